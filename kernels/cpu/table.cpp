// Builds the table of ops/table.py in C++, because Python takes longer to describe a small tensor than a
// kernel takes to process it. Tensors are read through DLPack's C exchange interface. The GIL is held.
#include "simd.h"

namespace {

struct Description {  // laid out as DLPack 1.x's DLTensor
  char* data;
  int device_type, device_index, ndim;
  unsigned char type_code, bits;
  u16 lanes;
  const i64 *shape, *strides;
  unsigned long long byte_offset;
};
constexpr int DL_CPU = 1, DL_FLOAT = 2, DL_BFLOAT = 4;

using Describe = int (*)(void* tensor, Description*);
using GetItem = void* (*)(void* list, i64 index);  // PyList_GetItem

// The number of elements, or -1 for a tensor that the kernels cannot take.
i64 read(const Description& tensor, Operand& operand) {
  i64 numel = 1;
  bool contiguous = true;
  for (int dim = tensor.ndim - 1; dim >= 0; numel *= tensor.shape[dim--])
    contiguous &= tensor.shape[dim] == 1 || tensor.strides[dim] == numel;
  const bool is_float = tensor.type_code == DL_FLOAT && (tensor.bits == 32 || tensor.bits == 16);
  if (tensor.device_type != DL_CPU || !(is_float || tensor.type_code == DL_BFLOAT)) return -1;
  operand = {tensor.data + tensor.byte_offset, tensor.bits == 32 ? FP32 : is_float ? FP16 : BF16};
  return numel == 0 || (contiguous && tensor.data) ? numel : -1;
}

}  // namespace

// Fills one column of rows that are `row_bytes` apart, starting with column 0.
// Returns the number of chunks, or -1 if some tensor does not fit.
extern "C" i64 fill_column(Describe describe, GetItem get_item, void* tensors, char* rows, i64 num_rows,
                           i64 row_bytes, int column, bool only_fp32) {
  i64 num_chunks = 0;
  for (i64 index = 0; index < num_rows; ++index, rows += row_bytes) {
    Row<1>& row = *reinterpret_cast<Row<1>*>(rows);
    Operand& operand = *reinterpret_cast<Operand*>(rows + sizeof row + (column - 1) * i64(sizeof(Operand)));
    Description tensor;
    const i64 numel = describe(get_item(tensors, index), &tensor) == 0 ? read(tensor, operand) : -1;
    if (numel < 0 || (column > 0 && numel != row.numel) || (only_fp32 && operand.dtype != FP32)) return -1;
    row.first_chunk = num_chunks;
    row.numel = numel;
    num_chunks += (numel + CHUNK - 1) / CHUNK;
  }
  return num_chunks;
}
