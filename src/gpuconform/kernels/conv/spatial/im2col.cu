// Unrolls x into columns [channels, filter_height, filter_width, batch, pitch], so that convolution becomes one matrix
// product for each group. Zeros pad each sample's output pixels to `pitch`. The other layouts are those of shape.cuh.
//
// A thread copies ROWS rows of one output pixel's window in CHANNELS channels, and has a read of each under way at
// once. A warp's writes are consecutive. The cap on the workspace keeps every index of the columns within 32 bits.

#include "../shape.cuh"
#include "../../../device/overlap.cuh"

extern "C" __global__ void im2col(const float* x, float* columns, const Shape s, Offset pitch) {
  let_next_kernel_start();
  const unsigned index = thread_index(), line = s.batch * unsigned(pitch), spans = (s.filter_height + ROWS - 1) / ROWS;
  const unsigned in_line = index % line, sample = in_line / unsigned(pitch), pixel = in_line % unsigned(pitch);
  const int channel = index / line / spans * CHANNELS, first_row = index / line % spans * ROWS;
  const int row = pixel / s.out_width, column = pixel % s.out_width;
  const float* from[CHANNELS * ROWS];
  unsigned to[CHANNELS * ROWS];
  bool exists[CHANNELS * ROWS], inside[CHANNELS * ROWS];
#pragma unroll
  for (int n = 0; n < CHANNELS * ROWS; ++n) {
    const int c = channel + n / ROWS, i = first_row + n % ROWS, y = row * s.stride_y - s.padding_y + i * s.dilation_y;
    exists[n] = c < s.channels && i < s.filter_height;
    inside[n] = exists[n] && row < s.out_height && unsigned(y) < unsigned(s.height);
    from[n] = plane_of(x, s, sample, c) + Offset(y) * s.width;
    to[n] = (c * s.filter_height + i) * s.filter_width * line + in_line;
  }
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int j = 0; j < s.filter_width; ++j) {
    const int at = column * s.stride_x - s.padding_x + j * s.dilation_x;
    float values[CHANNELS * ROWS];
#pragma unroll
    for (int n = 0; n < CHANNELS * ROWS; ++n)
      values[n] = inside[n] && unsigned(at) < unsigned(s.width) ? from[n][at] : 0.0f;
#pragma unroll
    for (int n = 0; n < CHANNELS * ROWS; ++n)
      if (exists[n]) columns[to[n] + j * line] = values[n];
  }
}
