// Fourier transforms that one thread makes in its registers, of lengths with no prime factors but 2 and 3.
// SIGN is that of the exponent: -1 forward and +1 back. Nothing is scaled.

struct alignas(8) Complex {
  float re, im;
};

__device__ inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
__device__ inline Complex operator*(float a, Complex b) { return {a * b.re, a * b.im}; }
__device__ inline Complex conjugate(Complex a) { return {a.re, -a.im}; }

template <int SIGN>
__device__ inline Complex times_i(Complex a) {
  return SIGN > 0 ? Complex{-a.im, a.re} : Complex{a.im, -a.re};
}

// The twiddle factors exp(2 pi i k / N), summed from its series in float64 by the compiler and rounded once.
template <int N>
struct Twiddles {
  Complex power[N];

  __device__ constexpr Twiddles() : power{} {
    for (int k = 0; k < N; ++k) {
      const double angle = 6.283185307179586 * k / N;
      double sums[2] = {}, term = 1;
      for (int n = 0; n < 48; term *= angle / ++n) sums[n % 2] += n % 4 < 2 ? term : -term;
      power[k] = {float(sums[0]), float(sums[1])};
    }
  }
};

// Returns a * exp(SIGN 2 pi i k / N), for a k that unrolling makes a constant.
template <int SIGN, int N>
__device__ __forceinline__ Complex rotated(Complex a, int k) {
  if (k == 0) return a;
  if (4 * k == N) return times_i<SIGN>(a);
  constexpr Twiddles<N> twiddles;
  return twiddles.power[k].re * a + twiddles.power[k].im * times_i<SIGN>(a);
}

// Transforms in place and in natural order, by decimation in time.
template <int SIGN, int N>
__device__ __forceinline__ void fft(Complex (&a)[N]) {
  if constexpr (N == 2) {
    const Complex sum = a[0] + a[1];
    a[1] = a[0] - a[1];
    a[0] = sum;
  } else if constexpr (N == 3) {
    constexpr float SINE = 0.8660254037844386f;
    const Complex sum = a[1] + a[2], middle = a[0] - 0.5f * sum, across = SINE * times_i<SIGN>(a[1] - a[2]);
    a[0] = a[0] + sum;
    a[1] = middle + across;
    a[2] = middle - across;
  } else {
    constexpr int RADIX = N > 4 && N % 4 == 0 ? 4 : N % 2 == 0 ? 2 : 3, PART = N / RADIX;
    static_assert(RADIX * PART == N);
    Complex parts[RADIX][PART];
#pragma unroll
    for (int n = 0; n < N; ++n) parts[n % RADIX][n / RADIX] = a[n];
#pragma unroll
    for (int r = 0; r < RADIX; ++r) fft<SIGN>(parts[r]);
#pragma unroll
    for (int k = 0; k < PART; ++k) {
      Complex butterfly[RADIX];
#pragma unroll
      for (int r = 0; r < RADIX; ++r) butterfly[r] = rotated<SIGN, N>(parts[r][k], r * k);
      fft<SIGN>(butterfly);
#pragma unroll
      for (int r = 0; r < RADIX; ++r) a[r * PART + k] = butterfly[r];
    }
  }
}
