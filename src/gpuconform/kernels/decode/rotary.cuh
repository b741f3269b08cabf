// The rotary embedding of one element. Needs half.cuh.

struct alignas(8) CosSin {
  float cosine, sine;
};

// An element becomes cosine times itself plus sine times its partner. One that is its own partner stays as it is.
struct Rotation {
  int partner;
  float cosine, sine;
};

// `cos_sin` is [positions, rotary / 2]. Elements from `rotary` on are not rotated.
__device__ inline Rotation rotation_of(int i, const CosSin* cos_sin, int position, int rotary, bool interleaved) {
  if (i >= rotary) return {i, 1.0f, 0.0f};
  const int pairs = rotary / 2;
  const bool second = interleaved ? i % 2 == 1 : i >= pairs;
  const int partner = interleaved ? i ^ 1 : second ? i - pairs : i + pairs;
  const CosSin angle = cos_sin[position * pairs + (interleaved ? i / 2 : second ? partner : i)];
  return {partner, angle.cosine, second ? angle.sine : -angle.sine};
}

__device__ inline Half rotated(const Half* head, int i, const Rotation& rotation) {
  const Half own = head[i], partner = head[rotation.partner];
  return rotation.partner == i ? own : to_half(to_float(own) * rotation.cosine + to_float(partner) * rotation.sine);
}
