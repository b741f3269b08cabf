// Matrix products in fp32 FMA: c = transposed a * b + bias, for each of several pairs of matrices.
// a is [pairs, depth, row_pitch] and b [pairs, depth, samples, column_pitch], where both pitches are multiples of 4.
// c is [samples, pairs, rows, columns], the bias [pairs, rows], and `partial` [slots, ROWS, COLUMNS, THREADS].
//
// A tile is TILE_ROWS x TILE_COLUMNS outputs, with the columns counted across all samples. A thread keeps the sums of
// ROWS x COLUMNS in registers. Both come in runs of four, and the runs of neighbouring threads adjoin. The block walks
// the depth in chunks, with the copies of later chunks under way. A thread reads its next operands while it multiplies.

#include "shape.cuh"
#include "outer_product.cuh"
#include "stream_k.cuh"

constexpr int THREADS = ROW_THREADS * COLUMN_THREADS;
constexpr int TILE_ROWS = ROWS * ROW_THREADS, TILE_COLUMNS = COLUMNS * COLUMN_THREADS;
// A line of shared memory holds a's and then b's values at one depth.
constexpr int LINE_BYTES = 4 * (TILE_ROWS + TILE_COLUMNS), STAGE_BYTES = CHUNK * LINE_BYTES;
constexpr int RUNS = (COLUMNS + 3) / 4;

static_assert(ROWS % 4 == 0 && COLUMNS % 2 == 0 && CHUNK % 2 == 0 && STAGES * STAGE_BYTES == SHARED_BYTES);

// The cap on the workspace keeps every extent of a and b within 32 bits.
struct Product {
  unsigned pairs, depth, rows, row_pitch, samples, columns, column_pitch;
};

struct Tile {
  unsigned pair, row, column;
};

__device__ inline Tile tile_at(unsigned index, const Product& p) {
  const unsigned down = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
  const unsigned across = (p.samples * p.column_pitch + TILE_COLUMNS - 1) / TILE_COLUMNS;
  return {index / down / across, index % down * TILE_ROWS, index / down % across * TILE_COLUMNS};
}

__device__ inline int first_row() { return threadIdx.x / COLUMN_THREADS * 4; }

// The distance from a thread's first row to its row `i`.
__device__ constexpr int rows_down(int i) { return i / 4 * 4 * ROW_THREADS + i % 4; }

// The last run has two columns if COLUMNS is no multiple of 4.
__device__ constexpr int length_of(int run) { return 4 * run + 4 <= COLUMNS ? 4 : 2; }

__device__ inline int column_in_tile(int run) {
  return 4 * run * COLUMN_THREADS + threadIdx.x % COLUMN_THREADS * length_of(run);
}

// Copies chunks of an operand, WIDTH wide. Zeros arrive past the depth, and nothing past the pitch.
template <int WIDTH>
struct Copier {
  static constexpr int IN_LINE = THREADS / CHUNK;
  const float* from;
  Address to;
  unsigned step;
  int width_left;

  __device__ Copier(const float* line, int pitch, int first, Address stage) {
    const int k = threadIdx.x / IN_LINE, in_line = threadIdx.x % IN_LINE * 4;
    from = line + (Offset(k) * pitch + first + in_line), to = kept(stage + k * LINE_BYTES + 4 * in_line);
    step = CHUNK * unsigned(pitch), width_left = min(pitch - first, WIDTH) - in_line;
  }

  __device__ void start_next_chunk(int stage, int depth_left) {
#pragma unroll
    for (int i = 0; i < WIDTH; i += 4 * IN_LINE)
      if (i < width_left) start_copy<16>(to + stage + 4 * i, from + i, int(threadIdx.x / IN_LINE) < depth_left);
    from += step;
  }
};

struct Fragments {
  float a[ROWS], b[COLUMNS];
};

struct Reader {
  Address a, b, last_b;

  __device__ explicit Reader(Address stages)
      : a(kept(stages + 4 * first_row())),
        b(kept(stages + 4 * (TILE_ROWS + column_in_tile(0)))),
        last_b(kept(stages + 4 * (TILE_ROWS + column_in_tile(RUNS - 1)))) {}

  __device__ void read(int line, Fragments& to) const {
#pragma unroll
    for (int i = 0; i < ROWS; i += 4) load_floats<4>(a + line + 4 * i * ROW_THREADS, to.a + i);
#pragma unroll
    for (int j = 0; j + 4 <= COLUMNS; j += 4) load_floats<4>(b + line + 4 * j * COLUMN_THREADS, to.b + j);
    if constexpr (COLUMNS % 4) load_floats<2>(last_b + line, to.b + COLUMNS - 2);
  }
};

// Writes COUNT of a thread's rows, from its row `first` on.
template <int COUNT>
__device__ inline void write_rows(const float (&sums)[COUNT][COLUMNS], int first, const Tile& tile, const float* bias,
                                  float* c, const Product& p) {
  const int row = tile.row + first_row() + rows_down(first), rows_left = p.rows - row;
  const Offset in_all = Offset(tile.pair) * p.rows + row;
  float biases[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    biases[i] = bias && rows_down(i) < rows_left ? bias[in_all + rows_down(i)] : 0.0f;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const unsigned across = tile.column + column_in_tile(run);
    const unsigned sample = across / p.column_pitch, column = across % p.column_pitch;
    if (sample >= p.samples) break;
    float* const corner = c + (Offset(sample) * p.pairs * p.rows + in_all) * p.columns + column;
    if (p.columns % 4 == 0) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const auto value = [&](int j) { return sums[i][(4 * run + j) % COLUMNS] + biases[i]; };
        float* const to = corner + Offset(rows_down(i)) * p.columns;
        if (rows_down(i) >= rows_left) continue;
        if (length_of(run) == 4)
          *reinterpret_cast<float4*>(to) = make_float4(value(0), value(1), value(2), value(3));
        else
          *reinterpret_cast<float2*>(to) = make_float2(value(0), value(1));
      }
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
#pragma unroll
        for (int j = 0; j < length_of(run); ++j)
          if (rows_down(i) < rows_left && column + j < p.columns)
            corner[Offset(rows_down(i)) * p.columns + j] = sums[i][4 * run + j] + biases[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
multiply(const float* a, const float* b, const float* bias, float* c, const Product p, float* partial,
         const Schedule schedule) {
  extern __shared__ __align__(16) unsigned char memory[];
  const Address stages = address_of(memory);
  const Reader reader(stages);
  let_next_kernel_start();

  for (Run run(schedule); run.remaining > 0; run.to_next_tile(schedule)) {
    const Tile tile = tile_at(run.tile, p);
    const int line = tile.pair * p.depth + run.chunk * CHUNK, b_pitch = p.samples * p.column_pitch;
    int depth = min(run.chunks_of_tile(schedule) * CHUNK, int(p.depth) - run.chunk * CHUNK);
    Copier<TILE_ROWS> of_a(a + Offset(line) * p.row_pitch, p.row_pitch, tile.row, stages);
    Copier<TILE_COLUMNS> of_b(b + Offset(line) * b_pitch, b_pitch, tile.column, stages + 4 * TILE_ROWS);
    const auto fetch = [&](int stage, int depth_left) {
      of_a.start_next_chunk(stage, depth_left), of_b.start_next_chunk(stage, depth_left);
      commit_copies();
    };
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) fetch(i * STAGE_BYTES, depth - i * CHUNK);
    wait_for_groups<STAGES - 2>();
    __syncthreads();

    float sums[ROWS][COLUMNS] = {};
    Fragments fragments[2];
    reader.read(0, fragments[0]);
#pragma unroll 1
    for (int stage = 0, spent = (STAGES - 1) * STAGE_BYTES; depth > 0; depth -= CHUNK) {
      fetch(spent, depth - (STAGES - 1) * CHUNK);
#pragma unroll
      for (int k = 0; k < CHUNK; ++k) {
        if (k == CHUNK - 1) {
          // Past this, the next chunk has arrived whole, and no thread still reads this one.
          wait_for_groups<STAGES - 2>();
          __syncthreads();
          spent = stage, stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
        }
        reader.read(stage + (k + 1) % CHUNK * LINE_BYTES, fragments[(k + 1) % 2]);
        // The compiler keeps the order best if the lines are the shorter side.
        add_outer_product<ROWS >= COLUMNS>(fragments[k % 2].a, fragments[k % 2].b, sums);
      }
    }
    wait_for_groups<0>();

    if (run.slot < 0) return write_rows(sums, 0, tile, bias, c, p);
    float* slot = partial + Offset(run.slot) * (TILE_ROWS * TILE_COLUMNS) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) slot[i * THREADS] = sums[i / COLUMNS][i % COLUMNS];
    __syncthreads();
  }
}

// A block finishes one of each thread's rows of a split tile.
extern "C" __global__ void __launch_bounds__(THREADS)
add_shares(const float*, const float*, const float* bias, float* c, const Product p, const float* partial,
           const Schedule schedule) {
  let_next_kernel_start();
  const int split_tile = blockIdx.x / ROWS, row = blockIdx.x % ROWS;
  const Tile tile = tile_at(schedule.whole_tiles + split_tile, p);
  float sums[1][COLUMNS] = {};
  add_slots<ROWS * COLUMNS, THREADS>(partial + row * COLUMNS * THREADS + threadIdx.x, split_tile, schedule, sums[0]);
  write_rows(sums, row, tile, bias, c, p);
}
