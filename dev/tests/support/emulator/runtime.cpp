// Runs a launch, one block after the other.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

// Each header needs those before it.
#include "interface.h"
#include "threads.h"
#include "memory.h"
#include "ptx.h"
#include "tma.h"

// Returns the first fault, or an empty text.
extern "C" const char* launch(Kernel (*describe)(), void* const* values, const Word* value_bytes, const Span* spans,
                              int value_count, int span_count, int blocks, int threads, int shared_bytes) {
  kernel = describe(), arguments = values, *fault = 0;
  if (!std::equal(value_bytes, value_bytes + value_count, kernel.parameter_bytes,
                  kernel.parameter_bytes + kernel.parameters))
    return "the arguments differ from the parameters in number or size";
  const Word static_bytes = kernel.shared_end - kernel.shared;
  // The static storage holds that of all kernels in the source, with padding.
  if (static_bytes > DYNAMIC_START - 1024 || shared_bytes > MAX_SHARED_BYTES) return "too much shared memory";
  static_span = {Word(kernel.shared), Word(kernel.shared_end)};
  dynamic_span = {Word(dynamic_shared), Word(dynamic_shared + shared_bytes)};
  tensors.assign(spans, spans + span_count);
  indices_.threads = {unsigned(threads), 1, 1}, indices_.blocks = {unsigned(blocks), 1, 1};
  for (indices_.block.x = 0; indices_.block.x < blocks && !*fault; ++indices_.block.x) {
    memset(kernel.shared, 0xff, static_bytes), memset(dynamic_shared, 0xff, shared_bytes);
    for (int t = 0; t < threads; ++t) copies[t].queue.clear(), products[t].queue.clear();
    reset_tma();
    run_block(threads);
  }
  return fault;
}
