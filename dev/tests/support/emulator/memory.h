// Checks every access: is it inside what the launch owns, and, in shared memory, is it ordered after the others?

constexpr unsigned MAX_SHARED_BYTES = 227 * 1024, DYNAMIC_START = 64 * 1024;

struct Span {
  Word start, end;

  bool holds(Word address, Word bytes) const { return start <= address && address + bytes <= end; }
};

// A vector clock: for each thread, the time before which its accesses are known to be over. Barriers of part of a
// block pass it on.
using Clock = std::array<Word, MAX_THREADS>;
static Clock known[MAX_THREADS];

struct Access {
  Word time : 48, thread : 16;

  bool precedes_mine() const {
    return time < block_synchronized || thread == ::thread() || time < known[::thread()][thread] ||
           (thread / 32 == ::thread() / 32 && time < warp().synchronized);
  }
};

// Two bytes of shared memory. Of many readers it keeps the latest, and another from as far away as there is one.
struct Cell {
  Access write, read, other_read;
  Word copy_started;
};

alignas(1024) char dynamic_shared[MAX_SHARED_BYTES];
static Cell cells[(DYNAMIC_START + MAX_SHARED_BYTES) / 2];
static Span static_span, dynamic_span;
static std::vector<Span> tensors;

unsigned __cvta_generic_to_shared(const void* pointer) {
  const Word address = Word(pointer);
  if (dynamic_span.holds(address, 0)) return address - dynamic_span.start + DYNAMIC_START;
  if (!static_span.holds(address, 0)) fail("a pointer that is not into shared memory is used as one");
  return address - static_span.start / 1024 * 1024;
}

static char* shared_at(unsigned address, int bytes) {
  const bool is_dynamic = address >= DYNAMIC_START;
  const Word pointer = is_dynamic ? dynamic_span.start + address - DYNAMIC_START
                                  : static_span.start / 1024 * 1024 + address;
  if (!(is_dynamic ? dynamic_span : static_span).holds(pointer, bytes)) fail("an access outside shared memory");
  if (address % bytes) fail("a misaligned access to shared memory");
  return reinterpret_cast<char*>(pointer);
}

void* __cvta_shared_to_generic(unsigned address) { return shared_at(address, 1); }

static void touch_shared(unsigned address, int bytes, bool writes) {
  const Access mine = {now, Word(thread())};
  for (Cell* cell = cells + address / 2; cell < cells + (address + bytes + 1) / 2; ++cell) {
    if (cell->copy_started >= block_started) fail("shared memory is used while a copy into it is under way");
    if (!cell->write.precedes_mine()) fail("a race with thread %d's write to shared memory", int(cell->write.thread));
    if (writes) {
      for (const Access& read : {cell->read, cell->other_read})
        if (!read.precedes_mine()) fail("a race with thread %d's read of shared memory", int(read.thread));
      cell->write = mine;
    } else {
      if (!cell->read.precedes_mine() &&
          (cell->read.thread / 32 != mine.thread / 32 || cell->other_read.precedes_mine()))
        cell->other_read = cell->read;
      cell->read = mine;
    }
  }
}

static void touch_global(Word address, Word bytes, bool writes) {
  for (const Span& tensor : tensors)
    if (tensor.holds(address, bytes)) return;
  fail("a %s of %d bytes outside the kernel's tensors", writes ? "write" : "read", int(bytes));
}

static inline void touch(const void* pointer, Word bytes, bool writes) {
  const Word address = Word(pointer);
  if (address - Word(stacks[thread()]) < STACK_BYTES || address - Word(&indices_) < sizeof indices_) return;
  if (dynamic_span.holds(address, bytes) || static_span.holds(address, bytes))
    return touch_shared(__cvta_generic_to_shared(pointer), bytes, writes);
  if (writes || !Span{Word(kernel.image), static_span.start}.holds(address, bytes))
    touch_global(address, bytes, writes);
}

#define HOOKS(bytes)                                                                    \
  void __tsan_read##bytes(void* pointer) { touch(pointer, bytes, false); }              \
  void __tsan_write##bytes(void* pointer) { touch(pointer, bytes, true); }              \
  void __tsan_unaligned_read##bytes(void* pointer) { touch(pointer, bytes, false); }    \
  void __tsan_unaligned_write##bytes(void* pointer) { touch(pointer, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* pointer, Word bytes) { touch(pointer, bytes, false); }
void __tsan_write_range(void* pointer, Word bytes) { touch(pointer, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }
}
