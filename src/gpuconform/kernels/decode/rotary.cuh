// The rotary embedding of one element. Needs half.cuh.

struct alignas(8) CosSin {
  float cosine, sine;
};

// `cos_sin` is [positions, rotary / 2]. Elements from `rotary` on are not rotated.
__device__ inline Half rotated(const Half* head, int i, const CosSin* cos_sin, int position, int rotary,
                               bool interleaved) {
  if (i >= rotary) return head[i];
  const int pairs = rotary / 2;
  const bool second = interleaved ? i % 2 == 1 : i >= pairs;
  const int partner = interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
  const CosSin angle = cos_sin[position * pairs + (interleaved ? i / 2 : second ? partner : i)];
  return to_half(to_float(head[i]) * angle.cosine + to_float(head[partner]) * (second ? angle.sine : -angle.sine));
}
