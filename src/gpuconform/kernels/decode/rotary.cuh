// The rotary embedding of one element. Needs half.cuh.

struct alignas(8) Turn {
  float cosine, sine;
};

// `turns` is [positions, rotary / 2]. Elements from `rotary` on do not turn.
__device__ inline Half turned(const Half* head, int i, const Turn* turns, int position, int rotary, bool interleaved) {
  if (i >= rotary) return head[i];
  const int pairs = rotary / 2;
  const bool second = interleaved ? i % 2 == 1 : i >= pairs;
  const int partner = interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
  const Turn turn = turns[position * pairs + (interleaved ? i / 2 : second ? partner : i)];
  return to_half(to_float(head[i]) * turn.cosine + to_float(head[partner]) * (second ? turn.sine : -turn.sine));
}
