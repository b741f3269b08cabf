// Inline PTX. What is asynchronous takes effect only when it is waited for, and holds its operands until then.

// A thread's operations in the order of their start, and their groups.
template <class Operation> struct Pending {
  std::deque<std::pair<int, Operation>> queue;
  int groups;

  void start(const Operation& operation) { queue.emplace_back(groups, operation); }
  void wait(int still_running) {
    for (; !queue.empty() && queue.front().first < groups - still_running; queue.pop_front())
      queue.front().second.finish();
  }
};

template <class T> static T& out(const Operands& o, int i) { return *static_cast<T*>(o.out[i]); }

static float decode(unsigned short bits, bool bf16) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (!bf16 && !exponent) return (bits >> 15 ? -fraction : fraction) * 0x1p-24f;
  const unsigned wide =
      bf16 ? bits << 16 : bits >> 15 << 31 | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  return reinterpret_cast<const float&>(wide);
}

static unsigned encode(double value, bool bf16) {
  const int fraction = bf16 ? 7 : 10, lowest = bf16 ? -126 : -14;
  const double infinity = bf16 ? 0x7f80 : 0x7c00, size = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  const int exponent = std::clamp(std::ilogb(size), lowest, 128);
  const double bits = (exponent - lowest << fraction) + std::nearbyint(std::ldexp(size, fraction - exponent));
  return std::signbit(value) << 15 | unsigned(std::min(bits, infinity));
}

void ptx_unknown(Operands) { fail("an instruction that translate.py does not list"); }
// Each block counts as a multiprocessor of its own.
void ptx_multiprocessor(Operands o) { out<unsigned>(o, 0) = indices_.block.x; }
void ptx_widen(Operands o) { out<float>(o, 0) = decode(o.in[0], false); }
void ptx_narrow(Operands o) { out<unsigned short>(o, 0) = encode(reinterpret_cast<const float&>(o.in[0]), o.type); }
void ptx_mask_and_set(Operands o) { out<unsigned>(o, 0) = o.in[0] & o.in[1] | o.in[2]; }

void ptx_narrow2(Operands o) {
  const auto half = [&](int i) { return encode(reinterpret_cast<const float&>(o.in[i]), o.type); };
  out<unsigned>(o, 0) = half(0) | half(1) << 16;
}

void ptx_fma2(Operands o) {
  const auto half = [&](int shift) {
    const auto at = [&](int i) { return double(decode(o.in[i] >> shift, o.type)); };
    return encode(at(0) * at(1) + at(2), o.type) << shift;
  };
  out<unsigned>(o, 0) = half(0) | half(16);
}

struct Copy {
  unsigned to;
  int bytes;
  char data[16];

  void mark(Word time) const {
    for (int i = 0; i < bytes / 2; ++i) cells[to / 2 + i].copy_started = time;
  }
  void finish() const {
    mark(0);
    touch_shared(to, bytes, true);
    memcpy(shared_at(to, bytes), data, bytes);
  }
};
static Pending<Copy> copies[MAX_THREADS];

static void start_copy(unsigned to, Word from, int bytes, int read) {
  Copy copy = {to, bytes};
  shared_at(to, bytes);
  if (from % bytes) fail("a copy from a misaligned address");
  if (read) touch_global(from, read, false), memcpy(copy.data, reinterpret_cast<void*>(from), read);
  touch_shared(to, bytes, true);
  copy.mark(now);
  copies[thread()].start(copy);
}

void ptx_copy(Operands o) { start_copy(o.in[0], o.in[1], o.in[2], o.in[3]); }
void ptx_commit_copies(Operands) { ++copies[thread()].groups; }
void ptx_wait_for_groups(Operands o) { copies[thread()].wait(o.in[0]); }

void ptx_ldmatrix(Operands o) {
  const auto& rows = exchange(o.in[0]);
  for (int i = 0; i < 4; ++i) {
    const unsigned row = rows[i * 8 + lane() / 4][0], offset = lane() % 4 * 4;
    memcpy(o.out[i], shared_at(row, 16) + offset, 4);
    touch_shared(row + offset, 4, false);
  }
}

static void store_transposed(const Operands& o, int matrices) {
  const auto& rows = exchange(o.in[0]);
  for (int i = 0; i < 2 * matrices; ++i) {
    const unsigned row = rows[i / 2 * 8 + lane() % 4 * 2 + i % 2][0], offset = lane() / 4 * 2;
    *reinterpret_cast<unsigned short*>(shared_at(row, 16) + offset) = o.in[1 + i / 2] >> i % 2 * 16;
    touch_shared(row + offset, 2, true);
  }
}

void ptx_stmatrix_x2(Operands o) { store_transposed(o, 2); }
void ptx_stmatrix_x4(Operands o) { store_transposed(o, 4); }

static int bytes_of(Operands::Type type) { return type == Operands::TF32 ? 4 : type >= Operands::E4M3 ? 1 : 2; }

// Widens the 32 bytes of a row that one instruction takes.
static void decode_row(const void* row, Operands::Type type, float (&values)[32]) {
  for (int k = 0; k < 32 / bytes_of(type); ++k) {
    const unsigned char byte = static_cast<const unsigned char*>(row)[k];
    if (type == Operands::S8) values[k] = static_cast<signed char>(byte);
    else if (type == Operands::E5M2) values[k] = decode(byte << 8, false);
    else if (type == Operands::E4M3) values[k] = decode(byte >> 7 << 15 | (byte & 127) << 7, false) * 256;
    else if (type == Operands::TF32) reinterpret_cast<unsigned&>(values[k]) = ((const unsigned*)row)[k] >> 13 << 13;
    else values[k] = decode(static_cast<const unsigned short*>(row)[k], type == Operands::BF16);
  }
}

static void accumulate(void* sum, const float* a, const float* b, Operands::Type type) {
  const double total = std::inner_product(a, a + 32 / bytes_of(type), b, 0.0, std::plus(), std::multiplies<double>());
  if (type == Operands::S8) *static_cast<unsigned*>(sum) += int(total);
  else *static_cast<float*>(sum) += total;
}

void ptx_mma(Operands o) {
  const auto& all = exchange(o.in[0] | o.in[2] << 32, o.in[1] | o.in[3] << 32, o.in[4] | o.in[5] << 32);
  const auto read = [&](int row, int post, float (&values)[32]) {
    const Word words[] = {all[row * 4][post], all[row * 4 + 1][post], all[row * 4 + 2][post], all[row * 4 + 3][post]};
    decode_row(words, o.type, values);
  };
  float rows[2][32], columns[2][32];
  for (int i = 0; i < 2; ++i) read(lane() / 4, i, rows[i]), read(lane() % 4 * 2 + i, 2, columns[i]);
  for (int i = 0; i < o.outputs; ++i) accumulate(o.out[i], rows[i / 2], columns[i % 2], o.type);
}

// Turing's instructions have the fragments of the first 16 bytes of the longer one, and for int8 of its first 8 rows.
void ptx_mma_k8(Operands o) {
  const Word in[] = {o.in[0], o.in[1], 0, 0, o.in[2], 0};
  ptx_mma({o.out, in, o.outputs, o.type});
}

void ptx_mma_m8(Operands o) {
  const Word in[] = {o.in[0], 0, 0, 0, o.in[1], 0};
  ptx_mma({o.out, in, o.outputs, o.type});
}

static Word fenced[MAX_THREADS];
void ptx_proxy_fence(Operands) { fenced[thread()] = ++now; }

static unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

static void read_asynchronously(unsigned address) {
  shared_at(address, 16), touch_shared(address, 16, false);
  const Access write = cells[address / 2].write;
  if (write.time >= fenced[write.thread]) fail("wgmma or a store reads a write that no proxy fence has followed");
}

// The operands are in shared memory, in rows of 128 swizzled bytes or in runs of vectors. Where `a` is 0, the thread's
// two rows of it came from registers. The sums are consecutive.
struct Wgmma {
  float* sums;
  int count;
  Word a, b;
  Operands::Type type;
  Word rows_of_a[2][4];

  static unsigned place(Word descriptor, int row, int half) {
    // A descriptor keeps 18 bits of an address, and here dynamic shared memory reaches further.
    const unsigned lowest = dynamic_span.holds(dynamic_span.start, 1) ? DYNAMIC_START : 0;
    const unsigned start = ((descriptor & 0x3fff) * 16 - lowest) % (1 << 18) + lowest;
    const unsigned eight = start + row / 8 * (descriptor >> 32 & 0x3fff) * 16;
    if (descriptor >> 62) return swizzled(eight + row % 8 * 128 + half * 16);
    return eight + row % 8 * 16 + half * (descriptor >> 16 & 0x3fff) * 16;
  }
  static void touch_row(Word descriptor, int row) {
    if (descriptor >> 62 > 1) fail("an operand of wgmma with a swizzle of less than 128 bytes");
    for (int half = 0; half < 2; ++half) read_asynchronously(place(descriptor, row, half));
  }
  void touch_operands() const {
    if (a) touch_row(a, thread() / 32 % 4 * 16 + lane() % 16);
    for (int row = lane(); row < 2 * count; row += 32) touch_row(b, row);
  }
  void read_row(Word descriptor, int row, float (&values)[32]) const {
    Word words[4];
    for (int half = 0; half < 2; ++half) memcpy(words + 2 * half, shared_at(place(descriptor, row, half), 16), 16);
    decode_row(words, type, values);
  }
  void finish() const {
    touch_operands();
    float rows[2][32], column[32];
    for (int r = 0; r < 2; ++r)
      a ? read_row(a, thread() / 32 % 4 * 16 + lane() / 4 + r * 8, rows[r]) : decode_row(rows_of_a[r], type, rows[r]);
    for (int c = 0; c < count / 2; ++c) {
      read_row(b, c / 2 * 8 + lane() % 4 * 2 + c % 2, column);
      for (int r = 0; r < 2; ++r) accumulate(&sums[c / 2 * 4 + r * 2 + c % 2], column, rows[r], type);
    }
  }
};
static Pending<Wgmma> products[MAX_THREADS];

void ptx_wgmma(Operands o) {
  const Wgmma product = {&out<float>(o, 0), o.outputs, o.in[0], o.in[1], o.type};
  product.touch_operands();
  products[thread()].start(product);
}

void ptx_wgmma_from_registers(Operands o) {
  Wgmma product = {&out<float>(o, 0), o.outputs, 0, o.in[4], o.type};
  const auto& all = exchange(o.in[0] | o.in[1] << 32, o.in[2] | o.in[3] << 32);
  for (int r = 0; r < 2; ++r)
    for (int i = 0; i < 8; ++i)
      reinterpret_cast<unsigned*>(product.rows_of_a[r])[i] = all[lane() / 4 * 4 + i % 4][i / 4] >> r * 32;
  product.touch_operands();
  products[thread()].start(product);
}

void ptx_commit_wgmma(Operands) { ++products[thread()].groups; }
void ptx_wait_for_wgmma(Operands o) { products[thread()].wait(o.in[0]); }
