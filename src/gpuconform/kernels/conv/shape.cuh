// The types and index arithmetic of all convolution kernels. Tensors are dense:
// x [batch, channels, height, width], weight [filters, channels / groups, filter_height, filter_width],
// y [batch, filters, out_height, out_width].
// Offsets are 64-bit and grids one-dimensional, so neither 2^31 elements nor 65,535 samples is a limit.

using Offset = long long;

struct Shape {
  int batch, channels, filters, groups;
  int height, width, filter_height, filter_width;
  int stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
  int out_height, out_width;
};

// Overlapping tiles of the zero-padded input, numbered by sample, then row, then column.
struct Tiling {
  int height, width, step_y, step_x, rows, columns;
};

__device__ inline Offset thread_index() { return Offset(blockIdx.x) * blockDim.x + threadIdx.x; }

// Splits the fastest-running coordinate off a flat index: returns the remainder, and leaves the quotient in `index`.
__device__ inline int divmod(Offset& index, int extent) {
  const Offset rest = index / extent;
  const int coordinate = int(index - rest * extent);
  index = rest;
  return coordinate;
}

// Reads a pixel of one channel of one sample, or zero outside the image.
__device__ inline float padded_pixel(const float* plane, const Shape& s, int row, int column) {
  const bool inside = unsigned(row) < unsigned(s.height) && unsigned(column) < unsigned(s.width);
  return inside ? plane[Offset(row) * s.width + column] : 0.0f;
}

__device__ inline const float* plane_of(const float* x, const Shape& s, Offset sample, int channel) {
  return x + (sample * s.channels + channel) * s.height * s.width;
}
