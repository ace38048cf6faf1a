// Matrix products in fp32, from operands of any dtype and either order, which are widened as they are read.
//
// Each element is summed in one order that only the depth decides. So no thread count, batch size or cut of
// the result changes a bit.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "threads.h"

// Steps are in elements, and one of the two is 1. ops/host_products.py packs the same fields.
struct Matrix {
  char* data;
  Dtype dtype;
  i64 row_step, column_step;

  INLINE Operand at(i64 row, i64 column) const {
    return {data + (row * row_step + column * column_step) * (dtype == FP32 ? 4 : 2), dtype};
  }
  INLINE Matrix from(i64 row, i64 column) const { return {at(row, column).data, dtype, row_step, column_step}; }
  INLINE Matrix transposed() const { return {data, dtype, column_step, row_step}; }
};

// result = alpha × a × b + beta × added. The rows of `result` and `added` are dense, and `added` may be null.
struct Product {
  Matrix a, b, result, added;
  i64 height, depth, width;
  float alpha, beta;
};

// Memory that one thread reuses from call to call.
struct Scratch {
  std::vector<Floats> vectors;

  float* of(i64 count) {
    if (i64(vectors.size()) * LANES < count) vectors.assign((count + LANES - 1) / LANES, Floats{});
    return reinterpret_cast<float*>(vectors.data());
  }
};

INLINE Matrix dense(float* data, i64 row_step) { return {reinterpret_cast<char*>(data), FP32, row_step, 1}; }

namespace products {

// A tile of the result fills the registers. A block of b stays in the L2 cache while all rows of a pass it.
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 8 ? 2 : 4, TILE_WIDTH = TILE_VECTORS * LANES;
constexpr int BLOCK_DEPTH = 384, BLOCK_WIDTH = LANES == 16 ? 256 : 192, BLOCK_ROWS = 96;
// A 16-bit result is summed in fp32 scratch, this many rows at a time.
constexpr int SUMMED_ROWS = 8 * BLOCK_ROWS;

INLINE Floats multiply_add(float a, Floats b, Floats total) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(a), b, total);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, total);
#else
  return a * b + total;
#endif
}

template <int FIRST, int... LANE>
INLINE Floats interleaved(Floats x, Floats y, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, y, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(x, y, Ints{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

INLINE void transpose(Floats (&square)[LANES]) {
  constexpr std::make_integer_sequence<int, LANES> lanes;
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
#pragma GCC unroll 8
    for (int row = 0; row < LANES / 2; ++row) {
      next[2 * row] = interleaved<0>(square[row], square[row + LANES / 2], lanes);
      next[2 * row + 1] = interleaved<LANES / 2>(square[row], square[row + LANES / 2], lanes);
    }
#pragma GCC unroll 16
    for (int row = 0; row < LANES; ++row) square[row] = next[row];
  }
}

// Lays a block of b out as [tile][depth][TILE_VECTORS], in the order in which `tile` reads it.
inline void pack(Matrix b, int depth, int width, Floats* packed) {
  auto place = [&](int k, int column) INLINE_LAMBDA -> Floats& {
    return packed[(column / TILE_WIDTH * depth + k) * TILE_VECTORS + column % TILE_WIDTH / LANES];
  };
  if (b.column_step == 1) {
    for (int k = 0; k < depth; ++k)
      for_vectors(width, [&](int column, int count) INLINE_LAMBDA {
        prefetch(b.at(k + 6, 0), column, 0);
        place(k, column) = load(b.at(k, 0), column, count);
      });
    return;
  }
  for (int column = 0; column < width; column += LANES)
    for (int k = 0; k < depth; k += LANES) {
      Floats square[LANES];
      const int columns = std::min(LANES, width - column), count = std::min(LANES, depth - k);
      if (columns == LANES && count == LANES) {
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; ++lane) {
          prefetch(b.at(k, column + lane + LANES), 0, 0);
          square[lane] = load(b.at(k, column + lane), 0);
        }
      } else {
        Floats edge[LANES] = {};
        for (int lane = 0; lane < columns; ++lane) edge[lane] = load(b.at(k, column + lane), 0, count);
        std::copy_n(edge, LANES, square);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; ++lane)
        if (lane < count) place(k + lane, column) = square[lane];
    }
}

// Copies rows, which are dense, into fp32.
inline Matrix widened(Matrix from, int height, int width, float* to) {
  const int step = (width + LANES - 1) / LANES * LANES;
  for (int row = 0; row < height; ++row)
    for_vectors(width, [&](int column, int count) INLINE_LAMBDA {
      prefetch(from.at(row + 12, 0), column, 0);
      *reinterpret_cast<Floats*>(to + row * step + column) = load(from.at(row, 0), column, count);
    });
  return dense(to, step);
}

// A product of one tile, whose a is fp32 and whose b is `packed`.
template <int VECTORS>
void tile(const Product& p, const Floats* packed) {
  const float* rows[TILE_ROWS];
  Floats totals[TILE_ROWS][VECTORS] = {};
  // Rows past the edge repeat the last one, and are not stored.
#pragma GCC unroll 6
  for (int row = 0; row < TILE_ROWS; ++row)
    rows[row] = reinterpret_cast<const float*>(p.a.data) + std::min<i64>(row, p.height - 1) * p.a.row_step;
  const i64 step = p.a.column_step, next_tile = TILE_ROWS * p.a.row_step;
  for (i64 start = 0, index = 0; start < p.depth; start += 16) {
#pragma GCC unroll 6
    for (int row = 0; row < TILE_ROWS; ++row) __builtin_prefetch(rows[row] + next_tile + index);
    if (start < 16 * TILE_ROWS)
      for (int v = 0; v < VECTORS; ++v) prefetch(p.result.at(start / 16, 0), v * LANES, 0);
#pragma GCC unroll 4
    for (i64 left = std::min<i64>(16, p.depth - start); left; --left, index += step, packed += TILE_VECTORS)
#pragma GCC unroll 6
      for (int row = 0; row < TILE_ROWS; ++row)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v)
          totals[row][v] = multiply_add(rows[row][index], packed[v], totals[row][v]);
  }
  if (p.height == TILE_ROWS && p.width == VECTORS * LANES && p.result.dtype == FP32 && p.added.dtype == FP32) {
    // The usual tile goes straight from the registers, which matters when the product is shallow.
    const Matrix result = {p.result.data, FP32, p.result.row_step, 1};
    const Matrix added = {p.added.data, FP32, p.added.row_step, 1};
    const float alpha = p.alpha, beta = p.beta;
#pragma GCC unroll 6
    for (int row = 0; row < TILE_ROWS; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        const Floats values = totals[row][v] * alpha;
        store(result.at(row, 0), v * LANES, LANES,
              added.data ? values + load(added.at(row, 0), v * LANES) * beta : values);
      }
    return;
  }
  Floats results[TILE_ROWS][VECTORS];
#pragma GCC unroll 6
  for (int row = 0; row < TILE_ROWS; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) results[row][v] = totals[row][v] * p.alpha;
  for (int row = 0; row < p.height; ++row) {
    const Operand added = p.added.data ? p.added.at(row, 0) : Operand{}, result = p.result.at(row, 0);
    for_vectors(int(p.width), [&](int column, int count) INLINE_LAMBDA {
      const Floats values = results[row][column / LANES];
      store(result, column, count, added.data ? values + load(added, column, count) * p.beta : values);
    });
  }
}

INLINE Product part_of(Product p, i64 row, i64 height, i64 column, i64 width) {
  const Matrix added = p.added.data ? p.added.from(row, column) : p.added;
  return {p.a.from(row, 0), p.b.from(0, column), p.result.from(row, column), added, height, p.depth, width,
          p.alpha,          p.beta};
}

// A product that is no deeper and no wider than a block.
inline void block(const Product& p) {
  thread_local Scratch for_a, for_b;
  Floats* const packed = reinterpret_cast<Floats*>(for_b.of(BLOCK_DEPTH * BLOCK_WIDTH));
  float* const copy = for_a.of(BLOCK_DEPTH * BLOCK_ROWS);
  const int depth = int(p.depth);
  pack(p.b, depth, int(p.width), packed);
  for (i64 first = 0; first < p.height; first += BLOCK_ROWS) {
    Product rows = part_of(p, first, std::min<i64>(BLOCK_ROWS, p.height - first), 0, p.width);
    if (p.a.column_step != 1) rows.a = widened(rows.a.transposed(), depth, int(rows.height), copy).transposed();
    else if (p.a.dtype != FP32) rows.a = widened(rows.a, int(rows.height), depth, copy);
    for (i64 row = 0; row < rows.height; row += TILE_ROWS)
      for (i64 column = 0; column < p.width; column += TILE_WIDTH) {
        const i64 width = std::min<i64>(TILE_WIDTH, p.width - column);
        constexpr void (*tiles[])(const Product&, const Floats*) = {tile<1>, tile<2>, tile<TILE_VECTORS - 1>,
                                                                    tile<TILE_VECTORS>};
        tiles[(width - 1) / LANES](part_of(rows, row, std::min<i64>(TILE_ROWS, rows.height - row), column, width),
                                   packed + column / LANES * depth);
      }
  }
}

// A product that is no wider than a block, in equal steps through its depth.
inline void strip(const Product& p) {
  thread_local Scratch for_sums;
  const i64 steps = (p.depth + BLOCK_DEPTH - 1) / BLOCK_DEPTH, step = ((p.depth - 1) / steps / 16 + 1) * 16;
  const bool sums_in_place = p.result.dtype == FP32 || steps == 1;
  const i64 parts = sums_in_place ? 1 : (p.height + SUMMED_ROWS - 1) / SUMMED_ROWS;
  const i64 height = (p.height + parts - 1) / parts;
  for (i64 row = 0; row < p.height; row += height) {
    const Product whole = part_of(p, row, std::min(height, p.height - row), 0, p.width);
    const Matrix sums = sums_in_place ? whole.result : dense(for_sums.of(height * BLOCK_WIDTH), BLOCK_WIDTH);
    for (i64 k = 0; k < p.depth; k += step)
      block({whole.a.from(0, k), whole.b.from(k, 0), k + step < p.depth ? sums : whole.result,
             k ? sums : whole.added, whole.height, std::min(step, p.depth - k), p.width, p.alpha,
             k ? 1 : p.beta});
  }
}

}  // namespace products

// Computes share `number` of `shares` on this thread. The result's strips are laid end to end and cut into
// shares of equal area, so that few threads pack the same block of b. No size is 0.
inline void multiply(const Product& p, i64 number = 0, i64 shares = 1) {
  using namespace products;
  const i64 tiles = (p.width + TILE_WIDTH - 1) / TILE_WIDTH;
  const i64 strips = (p.width + BLOCK_WIDTH - 1) / BLOCK_WIDTH;
  // A small b is quick to pack. Each thread then keeps to the rows that it has in the kernels around this.
  const bool by_rows = p.depth * p.width <= BLOCK_DEPTH * BLOCK_WIDTH && p.height >= shares * BLOCK_ROWS;
  for (i64 index = 0; index < strips; ++index) {
    const i64 column = tiles * index / strips * TILE_WIDTH;
    const i64 width = std::min(tiles * (index + 1) / strips * TILE_WIDTH, p.width) - column;
    auto first_row = [&](i64 share) {
      const i64 area = std::max<i64>(p.height * p.width * share / shares - p.height * column, 0);
      const i64 row = by_rows ? p.height * share / shares : area / width;
      return std::min((row + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS, p.height);
    };
    if (const i64 first = first_row(number), height = first_row(number + 1) - first; height)
      strip(part_of(p, first, height, column, width));
  }
}
