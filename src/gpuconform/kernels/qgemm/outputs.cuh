// The end of narrow.cu and wgmma.cu: adding the bias and the residual to adjacent outputs, and writing them as a word.

#include "../../device/half.cuh"

// y and the residual are [m, pairs], and the bias is [pairs]. Either addend may be null.
struct Outputs {
  const Half2 *bias, *residual;
  Half2* y;
  Offset m, pairs;
};

__device__ inline void add(float& first, float& second, Half2 both) {
  first += to_float(Half(both)), second += to_float(Half(both >> 16));
}

// One pair of columns, from some row on. Nothing outside the tensors is touched, and it reads as zero.
struct ColumnPair {
  const Half2 *biases, *residuals;
  Half2* y;
  bool has_residual;
  int stride, rows;

  __device__ ColumnPair(const Outputs& all, Offset row, Offset pair, int max_rows)
      : biases(all.bias ? all.bias + pair : nullptr),
        residuals(all.residual + row * all.pairs + pair),
        y(all.y + row * all.pairs + pair),
        has_residual(all.residual),
        stride(int(all.pairs)),
        rows(pair < all.pairs ? int(min(all.m - row, Offset(max_rows))) : 0) {}

  __device__ void skip(int count) { residuals += Offset(count) * stride, y += Offset(count) * stride, rows -= count; }

  __device__ Half2 bias() const { return biases && rows > 0 ? *biases : 0; }
  __device__ Half2 residual(int row) const { return has_residual && row < rows ? residuals[Offset(row) * stride] : 0; }

  __device__ void write(int row, float first, float second) const {
    if (row < rows) y[Offset(row) * stride] = to_half2(first, second);
  }
};
