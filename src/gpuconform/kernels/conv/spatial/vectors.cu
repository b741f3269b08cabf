// Copies 16-bit numbers [count, groups * channels, height, width], with any strides, into
// [count, height, width, groups, vectors], where the last vector of a group is filled up with zeros.

#include "../../../device/overlap.cuh"
#include "../shape.cuh"

struct Operand {
  Offset count, groups, channels, height, width;
  Offset strides[4];
};

// Neighbouring threads take two vectors, which fill a sector, of neighbouring pixels, which share sectors in NCHW.
extern "C" __global__ void into_vectors(const unsigned short* from, uint4* to, const Operand o, Offset together) {
  let_next_kernel_start();
  const int vectors = int(o.channels + 7) / 8;
  Offset index = thread_index();
  const int next = take(index, together), column = take(index, o.width), row = take(index, o.height);
  const int vector = take(index, vectors / int(together)) * together + next, group = take(index, o.groups);
  wait_for_earlier_kernels();
  if (index >= o.count) return;

  from += index * o.strides[0] + (group * o.channels + vector * 8) * o.strides[1] + row * o.strides[2] +
          column * o.strides[3];
  unsigned n[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) n[i] = vector * 8 + i < o.channels ? from[i * o.strides[1]] : 0;
  to[(((index * o.height + row) * o.width + column) * o.groups + group) * vectors + vector] = {
      n[0] | n[1] << 16, n[2] | n[3] << 16, n[4] | n[5] << 16, n[6] | n[7] << 16};
}
