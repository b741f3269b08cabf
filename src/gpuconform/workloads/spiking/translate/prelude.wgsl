// What generated WGSL needs in order to mean the same as the Python that it came from.

// Python's min and max keep the first operand on a tie, which decides the sign of a zero.
fn min_float(a: f32, b: f32) -> f32 { return select(a, b, b < a); }

fn max_float(a: f32, b: f32) -> f32 { return select(a, b, b > a); }

// Python's division rounds down, where WGSL rounds toward zero. Drivers disagree on `%` of a negative, so it is not used.
fn floor_divide(a: i32, b: i32) -> i32 { return a / b - i32(a / b * b != a && (a < 0) != (b < 0)); }

fn floor_modulo(a: i32, b: i32) -> i32 { return a - floor_divide(a, b) * b; }

fn shift_right(a: i32, b: i32) -> i32 { return a >> u32(b); }

// An expression of constants that overflows would not compile. One with a call in it is left to run.
fn at_run_time_float(a: f32) -> f32 { return a; }

fn at_run_time_int(a: i32) -> i32 { return a; }

// The `StageGrid` of grid.py.
struct StageGrid { length: i32, first_block: i32, blocks: i32, parts: i32 }
