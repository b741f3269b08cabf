// Unrolls x into columns [batch, channels, filter_height, filter_width, out_height * out_width], so that
// convolution becomes one matrix product per sample and group. The other layouts are those of shape.cuh.
//
// A thread copies the window of one output pixel in one channel; a warp's writes are consecutive.

#include "../shape.cuh"

extern "C" __global__ void im2col(const float* __restrict__ x, float* __restrict__ columns, const Shape s) {
  Offset sample = thread_index();
  const int column = divmod(sample, s.out_width), row = divmod(sample, s.out_height);
  const int channel = divmod(sample, s.channels);
  if (sample >= s.batch) return;

  const Offset out_plane = Offset(s.out_height) * s.out_width;
  const float* plane = plane_of(x, s, sample, channel);
  const int top = row * s.stride_y - s.padding_y, left = column * s.stride_x - s.padding_x;
  float* target = columns + (sample * s.channels + channel) * s.filter_height * s.filter_width * out_plane +
                  Offset(row) * s.out_width + column;
  for (int i = 0; i < s.filter_height; ++i)
    for (int j = 0; j < s.filter_width; ++j, target += out_plane)
      *target = padded_pixel(plane, s, top + i * s.dilation_y, left + j * s.dilation_x);
}
