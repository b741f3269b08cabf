// What generated CUDA needs in order to mean the same as the Python that it came from.

// Python's min and max keep the first operand on a tie, which decides the sign of a zero.
template <typename T>
__device__ inline T first_min(T a, T b) { return b < a ? b : a; }

template <typename T>
__device__ inline T first_max(T a, T b) { return b > a ? b : a; }

// Python's division rounds down, where C++ rounds toward zero.
__device__ inline int floor_divide(int a, int b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

__device__ inline int floor_modulo(int a, int b) { return a - floor_divide(a, b) * b; }
