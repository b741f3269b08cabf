// Copies 16-bit numbers [count, groups * channels, height, width], with any strides, into
// [count, height, width, groups, vectors], where the last vector of a group is filled up with zeros.

#include "../../../device/overlap.cuh"
#include "../shape.cuh"

struct Operand {
  Offset count, groups, channels, height, width;
  Offset strides[4];
};

// Neighbouring threads take `per_sector` vectors of one pixel: two if possible, which fill a 32-byte sector of the
// output. Then come neighbouring pixels, which share sectors of an NCHW input.
extern "C" __global__ void into_vectors(const unsigned short* from, uint4* to, const Operand o, Offset per_sector) {
  let_next_kernel_start();
  const int vectors = int(o.channels + 7) / 8;
  Offset index = thread_index();
  const int next = divmod(index, per_sector), column = divmod(index, o.width), row = divmod(index, o.height);
  const int vector = divmod(index, vectors / int(per_sector)) * per_sector + next, group = divmod(index, o.groups);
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
