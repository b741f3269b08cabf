// The transforms of overlap-save FFT convolution on tiles of SIDE x SIDE; cuBLAS makes the products between them.
// Spectra are complex, in the order that makes each frequency and group one dense product: the input's are
// [frequencies, channels, phases, tiles], the filters' [frequencies, filters, channels / groups, phases] and the
// output's [frequencies, filters, tiles]. A *plane* is one index of the axes after the first. polyphase.py explains
// phases, and the other layouts are those of shape.cuh.
//
// A real plane's spectrum mirrors itself, so only rows 0 to SIDE / 2 are kept, and of a row that is its own mirror
// image only the columns 0 to SIDE / 2. Frequencies are numbered along the rows.
//
// A block transforms PLANES consecutive planes, in two passes that exchange through shared memory. On the pixel side
// a thread has two neighbouring columns of one plane, as the real and imaginary part of one transform, and a warp
// runs along the image. On the spectrum side a thread has one row, and a warp runs along the planes.

#include "../shape.cuh"
#include "butterflies.cuh"

constexpr int PAIRS = (SIDE + 1) / 2, ROWS = SIDE / 2 + 1, THREADS = ROWS * PLANES;
constexpr int SMALL_FILTER_TAPS = 3;

// The `Axis` of polyphase.py.
struct Axis {
  int phases, spacing, pitch, step, tiles;
};

// Both passes are free of bank conflicts: an odd number of pairs spreads the planes over the banks by itself.
__device__ constexpr int slot(int plane, int pair) {
  const int index = plane * PAIRS + pair;
  return PAIRS % 2 ? index : index + index / 16;
}

// Holds the transforms of the pairs of columns, by row, between the two passes.
__shared__ Complex exchange[SIDE][slot(PLANES, 0)];

__device__ constexpr Twiddles<SIDE> TWIDDLES;

__device__ inline int mirror(int row) { return row ? SIDE - row : 0; }
__device__ inline bool is_kept(int row, int column) { return column < ROWS || row != mirror(row); }
__device__ inline int first_frequency(int row) { return row ? ROWS + (row - 1) * SIDE : 0; }

// Phases and spacings are nearly always 1, which spares the division.
__device__ inline int divmod_unless_one(Offset& index, int extent) { return extent == 1 ? 0 : divmod(index, extent); }

// Splits a tile's position along one axis off a flat index, and gives the first output that the tile yields.
__device__ inline int split_off_first_output(Offset& index, const Axis& axis) {
  const int residue = divmod_unless_one(index, axis.spacing);
  return divmod(index, axis.tiles) * axis.step * axis.spacing + residue;
}

__device__ inline void store_row(const Complex (&line)[SIDE], int row, Complex* __restrict__ plane, Offset planes) {
  plane += first_frequency(row) * planes;
#pragma unroll
  for (int j = 0; j < SIDE; ++j, plane += planes)
    if (is_kept(row, j)) *plane = line[j];
}

__device__ inline void load_row(Complex (&line)[SIDE], int row, const Complex* __restrict__ plane, Offset planes) {
  plane += first_frequency(row) * planes;
#pragma unroll
  for (int j = 0; j < SIDE; ++j, plane += planes) line[j] = is_kept(row, j) ? *plane : Complex{};
#pragma unroll
  for (int j = ROWS; j < SIDE; ++j)
    if (!is_kept(row, j)) line[j] = conjugate(line[SIDE - j]);
}

__device__ inline void load_columns(Complex (&line)[SIDE], int column, const float* __restrict__ x, Offset plane,
                                    const Shape& s, const Axis& down, const Axis& across) {
  int left = split_off_first_output(plane, across) * s.stride_x - s.padding_x + column * across.pitch;
  int top = split_off_first_output(plane, down) * s.stride_y - s.padding_y;
  const int sample = divmod(plane, s.batch);
  left += divmod_unless_one(plane, across.phases) * s.dilation_x;
  top += divmod_unless_one(plane, down.phases) * s.dilation_y;
  const bool has_first = unsigned(left) < unsigned(s.width);
  const bool has_second = unsigned(left + across.pitch) < unsigned(s.width) && column + 1 < SIDE;
  const float* pixel = plane_of(x, s, sample, int(plane)) + Offset(top) * s.width + left;
#pragma unroll
  for (int i = 0; i < SIDE; ++i, top += down.pitch, pixel += Offset(down.pitch) * s.width) {
    const bool inside = unsigned(top) < unsigned(s.height);
    line[i] = {inside && has_first ? pixel[0] : 0.0f, inside && has_second ? pixel[across.pitch] : 0.0f};
  }
}

// Stores two columns of outputs, without those that wrapped around their tile.
__device__ inline void store_columns(const Complex (&line)[SIDE], int column, const float* __restrict__ bias,
                                     float* __restrict__ y, Offset plane, const Shape& s, const Axis& down,
                                     const Axis& across) {
  const int left = split_off_first_output(plane, across) + column * across.spacing;
  const int top = split_off_first_output(plane, down);
  const Offset sample = divmod(plane, s.batch), filter = plane;
  if (column >= across.step || left >= s.out_width) return;
  const float bias_value = bias ? bias[filter] : 0.0f;
  float* pixel = y + ((sample * s.filters + filter) * s.out_height + top) * s.out_width + left;
  const bool has_second = column + 1 < across.step && left + across.spacing < s.out_width;
  const bool as_pair = has_second && across.spacing == 1 && s.out_width % 2 == 0 && Offset(pixel) % 8 == 0;
  const int bottom = min(s.out_height - top, down.step * down.spacing);
#pragma unroll
  for (int i = 0; i < SIDE; ++i, pixel += Offset(down.spacing) * s.out_width) {
    const Complex pair = line[i] + Complex{bias_value, bias_value};
    const bool inside = i * down.spacing < bottom;
    if (inside && as_pair) *reinterpret_cast<Complex*>(pixel) = pair;
    if (inside && !as_pair) pixel[0] = pair.re;
    if (inside && !as_pair && has_second) pixel[across.spacing] = pair.im;
  }
}

// Gives twice the spectra: separating a pair of columns needs a factor of one half, which the filters carry.
__device__ inline void transform_tiles(const float* __restrict__ x, Complex* __restrict__ spectra, Offset first,
                                       Offset planes, const Shape& s, const Axis& down, const Axis& across) {
  Complex line[SIDE];
  if (const int plane = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS; plane < PLANES && first + plane < planes) {
    load_columns(line, 2 * pair, x, first + plane, s, down, across);
    fft<-1>(line);
#pragma unroll
    for (int i = 0; i < SIDE; ++i) exchange[i][slot(plane, pair)] = line[i];
  }
  __syncthreads();
  const int plane = threadIdx.x % PLANES, row = threadIdx.x / PLANES;
  if (first + plane >= planes) return;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    const Complex own = exchange[row][slot(plane, pair)], other = conjugate(exchange[mirror(row)][slot(plane, pair)]);
    line[2 * pair] = own + other;
    if (2 * pair + 1 < SIDE) line[2 * pair + 1] = times_i<-1>(own - other);
  }
  fft<-1>(line);
  store_row(line, row, spectra + first + plane, planes);
}

// Makes one row of the transform down the columns of a filter's phase, which has at most WIDTH columns.
template <int WIDTH>
__device__ inline void sum_taps(Complex (&line)[SIDE], int row, const float* __restrict__ weight, Offset plane,
                                const Shape& s, const Axis& down, const Axis& across) {
  const int left = divmod_unless_one(plane, across.phases), top = divmod_unless_one(plane, down.phases);
#pragma unroll 1
  for (int i = top, power = 0; i < s.filter_height; i += down.phases, power = (power + row) % SIDE) {
    const float* taps = weight + (plane * s.filter_height + i) * s.filter_width + left;
    const Complex twiddle = 0.5f / (SIDE * SIDE) * TWIDDLES.power[power];
#pragma unroll
    for (int j = 0; j < WIDTH; ++j)
      line[j] = line[j] + (j * across.phases < s.filter_width - left ? taps[j * across.phases] : 0.0f) * twiddle;
  }
}

// Gives conjugate spectra, as a correlation needs, scaled for all three transforms. A filter has so few rows that
// each thread sums them for itself, and needs no first pass.
__device__ inline void transform_filters(const float* __restrict__ weight, Complex* __restrict__ spectra, Offset first,
                                         Offset planes, const Shape& s, const Axis& down, const Axis& across) {
  const Offset plane = first + threadIdx.x % PLANES;
  const int row = threadIdx.x / PLANES;
  if (plane >= planes) return;
  Complex line[SIDE] = {};
  if (SIDE - across.step < SMALL_FILTER_TAPS)
    sum_taps<SMALL_FILTER_TAPS>(line, row, weight, plane, s, down, across);
  else
    sum_taps<SIDE>(line, row, weight, plane, s, down, across);
  fft<+1>(line);
  store_row(line, row, spectra + plane, planes);
}

// Transforms the filters and the input in one launch, since in a small layer neither fills the GPU. The filters'
// blocks come first.
extern "C" __global__ void __launch_bounds__(THREADS)
    transform_operands(const float* __restrict__ x, const float* __restrict__ weight, Complex* __restrict__ spectra,
                       Complex* __restrict__ filter_spectra, Offset tile_planes, Offset filter_planes, const Shape s,
                       const Axis down, const Axis across) {
  const Offset first = Offset(blockIdx.x) * PLANES;
  if (first < filter_planes)
    transform_filters(weight, filter_spectra, first, filter_planes, s, down, across);
  else
    transform_tiles(x, spectra, (first - filter_planes) / PLANES * PLANES, tile_planes, s, down, across);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    transform_products(const Complex* __restrict__ products, const float* __restrict__ bias, float* __restrict__ y,
                       Offset planes, const Shape s, const Axis down, const Axis across) {
  const Offset first = Offset(blockIdx.x) * PLANES;
  Complex line[SIDE];
  if (const int plane = threadIdx.x % PLANES, row = threadIdx.x / PLANES; first + plane < planes) {
    load_row(line, row, products + first + plane, planes);
    fft<+1>(line);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const Complex even = line[2 * pair], odd = 2 * pair + 1 < SIDE ? line[2 * pair + 1] : Complex{};
      exchange[row][slot(plane, pair)] = even + times_i<+1>(odd);
      if (row != mirror(row)) exchange[mirror(row)][slot(plane, pair)] = conjugate(even - times_i<+1>(odd));
    }
  }
  __syncthreads();
  const int plane = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
  if (plane >= PLANES || first + plane >= planes) return;
#pragma unroll
  for (int i = 0; i < SIDE; ++i) line[i] = exchange[i][slot(plane, pair)];
  fft<+1>(line);
  store_columns(line, 2 * pair, bias, y, first + plane, s, down, across);
}
