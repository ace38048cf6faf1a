// A matrix product on torch's threads.
#include "product.h"

extern "C" void product(ParallelFor parallel_for, i64 threads, const char* fields) {
  constexpr i64 LEAST_WORK = 1 << 19;  // less would not repay waking a thread
  Product p;
  memcpy(&p, fields, sizeof p);
  const i64 work = std::max<i64>(p.height, 32) * p.depth * p.width;
  const i64 shares = std::clamp<i64>(work / LEAST_WORK, 1, threads);
  for_ranges(parallel_for, shares, 1, [&](i64 begin, i64 end) {
    for (i64 number = begin; number < end; ++number) multiply(p, number, shares);
  });
}
