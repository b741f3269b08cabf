// The threads of one block, as fibers. Each runs until it has to wait for others, and the last in the block goes first.

constexpr int MAX_THREADS = 1024, STACK_BYTES = 128 * 1024;

struct Barrier {
  int alive, waiting;
  unsigned round;

  bool release_if_full() {
    if (!waiting || waiting < alive) return false;
    waiting = 0, ++round;
    return true;
  }
};

struct Warp {
  Barrier barrier;
  Word synchronized;     // by `now`
  Word posts[2][32][4];  // The rounds take turns, so that a fast lane cannot overwrite what a slow one still reads.
};

struct Fiber {
  jmp_buf start, place;
  bool made, started, ended;
  Barrier* waits_at;
  unsigned for_round;
};

static Kernel kernel;
static void* const* arguments;
static Fiber fibers[MAX_THREADS];
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];
static Warp warps[MAX_THREADS / 32];
static Barrier block;
static Word now = 1, block_started, block_synchronized;
static jmp_buf scheduler;
static char fault[300];

Indices indices_;

static int thread() { return indices_.thread.x; }
static int lane() { return thread() % 32; }
static Warp& warp() { return warps[thread() / 32]; }

template <class... Values> [[noreturn]] static void fail(const char* format, Values... values) {
  const int length = snprintf(fault, sizeof fault, "block %u, thread %d: ", indices_.block.x, thread());
  snprintf(fault + length, sizeof fault - length, format, values...);
  _longjmp(scheduler, 1);
}

// Returns true for the thread that arrives last.
static bool wait_at(Barrier& barrier) {
  Fiber& fiber = fibers[thread()];
  fiber.waits_at = &barrier, fiber.for_round = barrier.round, ++barrier.waiting;
  if (barrier.release_if_full()) return true;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
  return false;
}

// Returns the values of every lane, once all have posted theirs.
static auto& exchange(Word a, Word b = 0, Word c = 0) {
  auto& posts = warp().posts[warp().barrier.round % 2];
  posts[lane()][0] = a, posts[lane()][1] = b, posts[lane()][2] = c;
  wait_at(warp().barrier);
  return posts;
}

void __syncthreads() {
  if (wait_at(block)) block_synchronized = ++now;
}

void __syncwarp(unsigned) {
  if (wait_at(warp().barrier)) warp().synchronized = ++now;
}

void __trap() { fail("a trap"); }

Word shuffle(Word value, int from) { return exchange(value)[from][0]; }

bool __all_sync(unsigned, bool mine) {
  const auto& posts = exchange(mine);
  return std::all_of(posts, posts + 32, [](const Word* post) { return post[0]; });
}

static void fiber_main() {
  if (!_setjmp(fibers[thread()].start)) _longjmp(scheduler, 1);
  kernel.call(arguments);
  fibers[thread()].ended = true, --block.alive, --warp().barrier.alive;
  if (block.release_if_full()) block_synchronized = ++now;
  if (warp().barrier.release_if_full()) warp().synchronized = ++now;
  _longjmp(scheduler, 1);
}

// Only the making of a fiber needs ucontext, whose every switch is a system call.
__attribute__((noinline)) static void resume(Fiber& fiber) {
  static ucontext_t context;
  if (_setjmp(scheduler)) return;
  if (std::exchange(fiber.made, true)) _longjmp(std::exchange(fiber.started, true) ? fiber.place : fiber.start, 1);
  getcontext(&context);
  context.uc_stack = {stacks[thread()], 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

static void run_block(int threads) {
  block = {threads}, block_started = block_synchronized = ++now;
  for (int t = 0; t < threads; ++t) {
    fibers[t].started = fibers[t].ended = false, fibers[t].waits_at = nullptr;
    warps[t / 32].barrier = {t % 32 + 1};
  }
  while (block.alive && !*fault) {
    bool moved = false;
    for (int t = threads - 1; t >= 0 && !*fault; --t) {
      Fiber& fiber = fibers[t];
      if (fiber.ended || (fiber.waits_at && fiber.waits_at->round == fiber.for_round)) continue;
      indices_.thread.x = t, moved = true;
      resume(fiber);
    }
    if (!moved) snprintf(fault, sizeof fault, "block %u: its threads wait at different barriers", indices_.block.x);
  }
}
