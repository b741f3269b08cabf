// Hopper's TMA, mbarriers, and the barrier of one warpgroup. A fetch lands at once, as a write of the thread that asked
// for it, so that a reader who has not waited for it is in a race.

constexpr int ROW = 64, MAX_IDLE_TRIES = 100 * MAX_THREADS;

static void merge(Clock& into, const Clock& from) {
  for (unsigned t = 0; t < indices_.threads.x; ++t) into[t] = std::max(into[t], from[t]);
}

// What those who have arrived know, and what they knew when the last round was complete.
struct Rendezvous {
  Clock gathered, published;

  void release() { merge(gathered, known[thread()]), gathered[thread()] = ++now; }
  void acquire() const { merge(known[thread()], published); }
};

struct WarpgroupBarrier : Rendezvous {
  Barrier barrier = {128};
};

struct Mbarrier : Rendezvous {
  int arrivals, missing, bytes, round;
};

struct Map {
  unsigned short* data;
  long long rows, columns, start[2], end[2], sizes[4];
};

struct Store {
  unsigned from;
  Map map;
  int column, row;
};

static WarpgroupBarrier warpgroup;
static std::map<unsigned, Mbarrier> mbarriers;
static std::multimap<int, Store> stores;
static int idle_tries;

static void reset_tma() { warpgroup = {}, mbarriers.clear(), stores.clear(), idle_tries = 0; }

void ptx_elect(Operands o) { exchange(0), out<unsigned>(o, 0) = lane() == 0; }

void ptx_sync_warpgroup(Operands) {
  warpgroup.release();
  if (wait_at(warpgroup.barrier)) warpgroup.published = warpgroup.gathered;
  warpgroup.acquire();
}

static Mbarrier& mbarrier_at(unsigned address) {
  if (!mbarriers.count(address)) fail("a barrier that was never started");
  return mbarriers[address];
}

static void report(unsigned address, int arrivals, int bytes) {
  Mbarrier& b = mbarrier_at(address);
  b.release(), b.missing -= arrivals, b.bytes += bytes, idle_tries = 0;
  if (b.missing < 0 || b.bytes < 0) fail("more arrivals or bytes than a barrier expects");
  if (!b.missing && !b.bytes) b.missing = b.arrivals, ++b.round, b.published = b.gathered;
}

void ptx_start_barrier(Operands o) { mbarriers[o.in[0]] = {{}, int(o.in[1]), int(o.in[1])}; }
void ptx_arrive(Operands o) { report(o.in[0], 1, 0); }
void ptx_arrive_expecting(Operands o) { report(o.in[0], 1, o.in[1]); }

void ptx_try_wait(Operands o) {
  const Mbarrier& b = mbarrier_at(o.in[0]);
  if ((out<unsigned>(o, 0) = b.round % 2 != o.in[1])) b.acquire();
  else if (++idle_tries > MAX_IDLE_TRIES) fail("a barrier that never completes");
}

// `next_row` gives where each row's numbers begin, or null outside the tensor.
template <class Rows> static void fetch(unsigned to, const Map& m, long long numbers, unsigned barrier, Rows next_row) {
  for (int row = 0; row < m.rows; ++row) {
    const unsigned short* const from = next_row(row);
    for (int i = 0; i < m.columns; i += 8) {
      const unsigned plain = to + (row * m.columns + i) * 2, address = m.columns == ROW ? swizzled(plain) : plain;
      touch_shared(address, 16, true);
      if (from && i < numbers) memcpy(shared_at(address, 16), from + i, 16);
      else memset(shared_at(address, 16), 0, 16);
    }
  }
  fenced[thread()] = ++now;
  report(barrier, 0, -m.rows * m.columns * 2);
}

void ptx_copy_bytes(Operands o) {
  const Word to = o.in[0], from = o.in[1], bytes = o.in[2];
  if ((to | from | bytes) % 16) fail("a bulk copy that is not of whole, aligned vectors");
  touch_global(from, bytes, false);
  for (Word i = 0; i < bytes; i += 16) memcpy(shared_at(to + i, 16), reinterpret_cast<char*>(from) + i, 16);
  touch_shared(to, bytes, true);
  report(o.in[3], 0, -int(bytes));
}

void ptx_copy_matrix_box(Operands o) {
  const Map& m = *reinterpret_cast<const Map*>(o.in[1]);
  const int column = o.in[2], first = o.in[3];
  fetch(o.in[0], m, m.sizes[1] - column, o.in[4], [&](int row) {
    return first + row < m.sizes[0] ? m.data + (first + row) * m.sizes[1] + column : nullptr;
  });
}

void ptx_copy_box(Operands o) {
  const Map& m = *reinterpret_cast<const Map*>(o.in[1]);
  const int column = o.in[2], middle = o.in[3], first = o.in[4];
  fetch(o.in[0], m, m.sizes[2] - column, o.in[5], [&](int row) {
    const bool inside = first + row < m.sizes[0] && middle < m.sizes[1];
    return inside ? m.data + ((first + row) * m.sizes[1] + middle) * m.sizes[2] + column : nullptr;
  });
}

void ptx_copy_pixels(Operands o) {
  const Map& m = *reinterpret_cast<const Map*>(o.in[1]);
  const long long bottom = m.sizes[1] + m.end[0], right = m.sizes[2] + m.end[1];
  int channel = o.in[2], column = o.in[3], row = o.in[4], sample = o.in[5];
  if (row < m.start[0] || row >= bottom || column < m.start[1] || column >= right) fail("a pixel outside its frame");
  fetch(o.in[0], m, m.sizes[3] - channel, o.in[6], [&](int) {
    const Word y = row + o.in[7], x = column;
    const bool inside = sample < m.sizes[0] && y < m.sizes[1] && x < m.sizes[2];
    const unsigned short* const pixel = m.data + ((sample * m.sizes[1] + y) * m.sizes[2] + x) * m.sizes[3] + channel;
    if (++column == right) column = m.start[1], ++row;
    if (row == bottom) row = m.start[0], ++sample;
    return inside ? pixel : nullptr;
  });
}

static void read_box(const Store& store, bool writes) {
  const Map& m = store.map;
  for (int row = 0; row < m.rows; ++row)
    for (int i = 0; i < ROW; i += 8) {
      const unsigned address = swizzled(store.from + (row * ROW + i) * 2);
      read_asynchronously(address);
      if (writes && store.row + row < m.sizes[0] && store.column + i < m.sizes[1])
        memcpy(m.data + (store.row + row) * m.sizes[1] + store.column + i, shared_at(address, 16), 16);
    }
}

void ptx_store_box(Operands o) {
  const Store store = {unsigned(o.in[0]), *reinterpret_cast<const Map*>(o.in[1]), int(o.in[2]), int(o.in[3])};
  read_box(store, false);
  stores.emplace(thread(), store);
}

void ptx_wait_for_stores(Operands) {
  for (auto [own, end] = stores.equal_range(thread()); own != end; ++own) read_box(own->second, true);
  stores.erase(thread());
}
