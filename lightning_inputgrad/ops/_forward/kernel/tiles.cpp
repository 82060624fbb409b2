// Carries out a plan, which is a list of simple operations, on one tile of points after another.
//
// A tile is so small that its intermediate results stay in the cache. It lies in memory as rows, and a row holds one
// column of a tensor for all points of the tile. So each point has a lane, and no layer needs padding.
// `operations.py` has the same structures and codes, and says what each operation does.

#include <stdint.h>

#include "vectors.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace {

constexpr int ROW_VECTORS = VECTOR_BYTES == 64 ? 2 : 3;
constexpr int TILE = ROW_VECTORS * LANES;
// A matrix product holds a block of sums in three quarters of the registers.
constexpr int block_rows(int vectors) { return REGISTERS * 3 / 4 / vectors < 12 ? REGISTERS * 3 / 4 / vectors : 12; }
constexpr int BLOCK_ROWS = block_rows(ROW_VECTORS);
// A sum of products holds the addresses of this many terms in registers.
constexpr int TERMS_IN_A_PASS = 4;
// The gradient of a weight takes this many streams at a time, which still fit the first cache when transposed.
constexpr int OUTER_STREAMS = 8;
// A thread adds its sums to the gradients after this many tiles, so that rounding errors do not pile up in them.
constexpr int64_t TILES_IN_A_ROUND = 256;

struct Row {
    Vector vectors[ROW_VECTORS];

    Real* lanes() { return reinterpret_cast<Real*>(vectors); }
};

enum Area : int32_t { NOWHERE, WORKSPACE, KEPT, AREAS };

struct Place {
    Area area;
    int32_t row;
};

struct Term {
    double weight;
    Place left, right;
};

enum Code : int32_t {
    BROADCAST, PACK, LOAD, LOAD_GRADIENT, STORE, CHECK, CHECK_SIZE,
    PRODUCTS, DIVIDE, MIX, MATMUL, OUTER, GREATER, EQUAL, FMOD, ROUND,
    SQRT, EXP, EXPM1, LOG, LOG1P, TANH, ATAN, SIGMOID, ERF, QUICK_ERF, ERFC, SOFTPLUS, SOFTPLUS_SLOPE, SINE_AND_COSINE,
    ACCUMULATE_ROWS, ACCUMULATE_MATRIX,
};

struct Operation {
    Code code;
    int32_t width, inner_width;
    Place result;
    // Entry (i, j) of the tensor is at `offset + i * stride + j * step`.
    int32_t tensor, offset, stride, step;
    int32_t term_count;
    double number;
    const Term* terms;
    // For MIX. Each group is its length, followed by its rows.
    const int32_t* groups;
};

struct Stage {
    const Operation* operations;
    int64_t count;
};

struct Plan {
    Stage before, each_tile, after;
    int64_t workspace_rows, kept_rows;
};

template <typename T>
T smaller(T a, T b) {
    return a < b ? a : b;
}

// Calls `action` with `count` as a constant of the compiler, so that sums stay in registers.
template <int MOST, typename Action>
INLINE void with_constant(int count, Action action) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, action);
    }
    action(std::integral_constant<int, MOST>{});
}

// Calls `action(first, count)` for blocks of even size. A small last block would wait for its own sums.
template <int MOST, typename Action>
INLINE void for_each_block(int rows, Action action) {
    const int blocks = (rows + MOST - 1) / MOST, size = rows / blocks, larger = rows % blocks;
    for (int block = 0, first = 0; block < blocks; ++block) {
        const int count = block < larger ? size + 1 : size;
        action(first, count);
        first += count;
    }
}

// sums[i] += factors[i * ROW_STEP + k * INNER_STEP] * rows[k], for all k < length.
template <int ROW_STEP, int INNER_STEP, int COUNT, int VECTORS>
INLINE void add_products(Vector (&sums)[COUNT][VECTORS], const Real* factors, const Row* rows, int length) {
    _Pragma("GCC unroll 2") for (int k = 0; k < length; ++k, factors += INNER_STEP) {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            UNROLL for (int v = 0; v < VECTORS; ++v) sums[i][v] += factors[i * ROW_STEP] * rows[k].vectors[v];
        }
    }
}

// Numbers too small for the exponent make an Intel CPU many times as slow. Inside the scope they count as zero.
class WithoutDenormals {
#ifdef __SSE__
    static constexpr unsigned FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x40;
    const unsigned before = _mm_getcsr();

  public:
    WithoutDenormals() { _mm_setcsr(before | FLUSH_RESULTS | FLUSH_OPERANDS); }
    ~WithoutDenormals() { _mm_setcsr(before); }
#endif
};

// One thread's view of a call.
class Worker {
  public:
    Worker(Real* const* tensors, Row* workspace) : tensors(tensors), areas{nullptr, workspace, nullptr} {}

    void move_to(int64_t tile, int64_t points, Row* kept) {
        first_point = tile * TILE;
        point_count = smaller<int64_t>(TILE, points - first_point);
        areas[KEPT] = kept;
    }

    void run(const Stage& stage) {
        for (int64_t index = 0; index < stage.count; ++index) run(stage.operations[index]);
    }

    bool saw_only_finite() const {
        for (int lane = 0; lane < LANES; ++lane) {
            if (zero_if_finite[lane] != 0) return false;
        }
        return true;
    }

  private:
    Real* const* tensors;
    Row* areas[AREAS];
    int64_t first_point = 0;
    int point_count = 0;
    Vector zero_if_finite{};

    Row* at(Place place) const { return areas[place.area] + place.row; }
    Row* operand(const Operation& op) const { return at(op.terms[0].left); }

    Real& entry(const Operation& op, int64_t i, int64_t j) const {
        return tensors[op.tensor][op.offset + i * op.stride + j * op.step];
    }

    void run(const Operation& op) {
        const Real threshold = op.number;
        switch (op.code) {
            case BROADCAST: return broadcast(op);
            case PACK: return pack(op);
            case LOAD:
            case LOAD_GRADIENT: return load(op);
            case STORE: return store(op);
            case CHECK: return check(op);
            case PRODUCTS: return products(op);
            case CHECK_SIZE: return check_size(op);
            case DIVIDE: return combine(op, [](Vector x, Vector y) { return x / y; });
            case GREATER: return combine(op, [](Vector x, Vector y) { return x > y ? splat(1) : splat(0); });
            case EQUAL: return combine(op, [](Vector x, Vector y) { return x == y ? splat(1) : splat(0); });
            case FMOD: return combine(op, [](Vector x, Vector y) { return truncated_remainder(x, y); });
            case MIX: return mix(op);
            case MATMUL: return matmul(op);
            case OUTER: return outer(op);
            case EXP: return apply(op, [](Vector x) { return exponential(x); });
            case TANH: return apply(op, [](Vector x) { return hyperbolic_tangent(x); });
            case SIGMOID: return apply(op, [](Vector x) { return sigmoid(x); });
            case ROUND: return apply(op, [](Vector x) { return nearest_integer(x); });
            case SQRT: return apply(op, [](Vector x) { return by_lanes(x, [](Real x) { return sqrt(x); }); });
            case EXPM1: return apply(op, [](Vector x) { return exponential_minus_one(x); });
            case LOG: return apply(op, [](Vector x) { return logarithm(x); });
            case LOG1P: return apply(op, [](Vector x) { return logarithm_of_one_plus(x); });
            case ATAN: return apply(op, [](Vector x) { return arc_tangent(x); });
            case ERF: return apply(op, [](Vector x) { return error_function(x); });
            case QUICK_ERF: return apply(op, [](Vector x) { return quick_error_function(x); });
            case ERFC: return apply(op, [](Vector x) { return by_lanes(x, [](Real x) { return erfc(x); }); });
            case SOFTPLUS: return apply(op, [=](Vector x) { return x > threshold ? x : softplus(x); });
            case SOFTPLUS_SLOPE: return apply(op, [=](Vector x) { return x > threshold ? splat(1) : sigmoid(x); });
            case SINE_AND_COSINE: return sines_and_cosines(op);
            case ACCUMULATE_ROWS: return accumulate_rows(op);
            case ACCUMULATE_MATRIX: return accumulate_matrix(op);
        }
    }

    // --- Between tensors and rows ---

    void broadcast(const Operation& op) {
        for (int column = 0; column < op.width; ++column) {
            for (Vector& vector : at(op.result)[column].vectors) vector = splat(entry(op, 0, column));
        }
    }

    // Lays a matrix out in the order in which `matmul` reads it.
    void pack(const Operation& op) {
        Real* packed = at(op.result)->lanes();
        for_each_block<BLOCK_ROWS>(op.width, [&](int first, int count) {
            for (int k = 0; k < op.inner_width; ++k) {
                for (int i = first; i < first + count; ++i) *packed++ = entry(op, i, k);
            }
        });
    }

    // The spare lanes of the last tile repeat a point, so they are finite if it is. Their gradient is zero.
    void load(const Operation& op) {
        for (int column = 0; column < op.width; ++column) {
            Real* lanes = at(op.result)[column].lanes();
            for (int lane = 0; lane < point_count; ++lane) lanes[lane] = entry(op, first_point + lane, column);
            for (int lane = point_count; lane < TILE; ++lane) lanes[lane] = op.code == LOAD ? lanes[0] : 0;
        }
    }

    void store(const Operation& op) {
        for (int column = 0; column < op.width; ++column) {
            const Real* lanes = operand(op)[column].lanes();
            for (int lane = 0; lane < point_count; ++lane) entry(op, first_point + lane, column) = lanes[lane];
        }
    }

    void check(const Operation& op) {
        for (int column = 0; column < op.width; ++column) {
            for (Vector vector : operand(op)[column].vectors) zero_if_finite += vector - vector;
        }
    }

    // The units of a problem hold for all its points, so one tile shows whether its derivatives would underflow.
    void check_size(const Operation& op) {
        if (first_point) return;
        Vector largest{};
        for (int v = 0; v < op.width * ROW_VECTORS; ++v) {
            const Vector size = magnitude(vectors_at(op.terms[0].left)[v]);
            largest = size > largest ? size : largest;
        }
        Real size = 0;
        for (int lane = 0; lane < LANES; ++lane) size = largest[lane] > size ? largest[lane] : size;
        if (0 < size && size < op.number) zero_if_finite += 1;
    }

    void accumulate_rows(const Operation& op) {
        for (int column = 0; column < op.width; ++column) {
            double total = 0;
            for (int lane = 0; lane < TILE; ++lane) total += operand(op)[column].lanes()[lane];
            entry(op, 0, column) += total;
        }
    }

    // The counterpart of `outer`.
    void accumulate_matrix(const Operation& op) {
        Row* rows = operand(op);
        for (int start = 0; start < op.inner_width; start += TILE) {
            const int lanes = smaller(TILE, op.inner_width - start);
            for (int i = 0; i < op.width; ++i, ++rows) {
                for (int lane = 0; lane < lanes; ++lane) entry(op, i, start + lane) += rows->lanes()[lane];
            }
        }
    }

    // --- Entry by entry ---

    void products(const Operation& op) {
        Row* result = at(op.result);
        const Vector constant = splat(op.number);
        const int count = smaller(TERMS_IN_A_PASS, op.term_count);
        if (!count) {
            for (int v = 0; v < op.width * ROW_VECTORS; ++v) vectors_at(op.result)[v] = constant;
            return;
        }
        add_terms(op, op.terms, count, [=](int, int) { return constant; });
        for (int done = count; done < op.term_count; done += TERMS_IN_A_PASS) {
            const auto so_far = [=](int row, int v) { return result[row].vectors[v]; };
            add_terms(op, op.terms + done, smaller(TERMS_IN_A_PASS, op.term_count - done), so_far);
        }
    }

    template <typename Start>
    INLINE void add_terms(const Operation& op, const Term* terms, int count, Start start) {
        with_constant<TERMS_IN_A_PASS>(count, [&](auto constant) {
            constexpr int COUNT = decltype(constant)::value;
            const Row *left[COUNT], *right[COUNT];
            Real weight[COUNT];
            UNROLL for (int t = 0; t < COUNT; ++t) {
                left[t] = at(terms[t].left), right[t] = at(terms[t].right), weight[t] = terms[t].weight;
            }
            Row* result = at(op.result);
            _Pragma("GCC unroll 2") for (int row = 0, width = op.width; row < width; ++row) {
                UNROLL for (int v = 0; v < ROW_VECTORS; ++v) {
                    Vector sum = start(row, v);
                    UNROLL for (int t = 0; t < COUNT; ++t) {
                        sum += weight[t] * left[t][row].vectors[v] * right[t][row].vectors[v];
                    }
                    result[row].vectors[v] = sum;
                }
            }
        });
    }

    Vector* vectors_at(Place place, int row = 0) const { return reinterpret_cast<Vector*>(at(place) + row); }

    template <typename Function>
    void combine(const Operation& op, Function function) {
        const Vector *left = vectors_at(op.terms[0].left), *right = vectors_at(op.terms[0].right);
        Vector* result = vectors_at(op.result);
        for (int v = 0, count = op.width * ROW_VECTORS; v < count; ++v) result[v] = function(left[v], right[v]);
    }

    void mix(const Operation& op) {
        const Row* rows = operand(op);
        const int32_t* group = op.groups;
        for (Row *result = at(op.result), *end = result + op.width; result < end; ++result) {
            Row total{};
            for (int count = *group++; count; --count, ++group) {
                UNROLL for (int v = 0; v < ROW_VECTORS; ++v) total.vectors[v] += rows[*group].vectors[v];
            }
            UNROLL for (int v = 0; v < ROW_VECTORS; ++v) result->vectors[v] = total.vectors[v];
        }
    }

    template <typename Function>
    void apply(const Operation& op, Function function) {
        const Vector* x = vectors_at(op.terms[0].left);
        Vector* result = vectors_at(op.result);
        for (int row = 0, count = op.width * ROW_VECTORS; row < count; row += ROW_VECTORS) {
            Vector values[ROW_VECTORS];
            UNROLL for (int v = 0; v < ROW_VECTORS; ++v) values[v] = function(x[row + v]);
            UNROLL for (int v = 0; v < ROW_VECTORS; ++v) result[row + v] = values[v];
        }
    }

    void sines_and_cosines(const Operation& op) {
        const Vector* x = vectors_at(op.terms[0].left);
        Vector *sines = vectors_at(op.result), *cosines = vectors_at(op.result, op.width);
        const int count = op.width * ROW_VECTORS;
        Bits is_large{};
        for (int v = 0; v < count; ++v) {
            sine_and_cosine(x[v], sines[v], cosines[v]);
            is_large |= magnitude(x[v]) > LARGEST_QUICK_ANGLE;
        }
        for (int lane = 0; lane < LANES; ++lane) {
            for (int v = 0; is_large[lane] && v < count; ++v) {
                if (const double angle = x[v][lane]; fabs(angle) > LARGEST_QUICK_ANGLE) {
                    sines[v][lane] = sin(angle);
                    cosines[v][lane] = cos(angle);
                }
            }
        }
    }

    // --- Matrix products ---

    void matmul(const Operation& op) {
        const Real* packed = at(op.terms[0].right)->lanes();
        const Real* bias = op.tensor < 0 ? nullptr : tensors[op.tensor];
        const Row* rows = operand(op);
        Row* result = at(op.result);
        const int length = op.inner_width;
        for_each_block<BLOCK_ROWS>(op.width, [=](int first, int count) {
            with_constant<BLOCK_ROWS>(count, [=](auto constant) {
                constexpr int COUNT = decltype(constant)::value;
                Vector sums[COUNT][ROW_VECTORS];
                UNROLL for (int i = 0; i < COUNT; ++i) {
                    UNROLL for (int v = 0; v < ROW_VECTORS; ++v) sums[i][v] = splat(bias ? bias[first + i] : 0);
                }
                add_products<1, COUNT>(sums, packed + first * length, rows, length);
                UNROLL for (int i = 0; i < COUNT; ++i) {
                    UNROLL for (int v = 0; v < ROW_VECTORS; ++v) result[first + i].vectors[v] = sums[i][v];
                }
            });
        });
    }

    // This product sums over points. So TILE rows of the right factors at a time are transposed, and the lanes of the
    // result stand for those.
    void outer(const Operation& op) {
        Row transposed[OUTER_STREAMS][TILE];
        for (int done = 0; done < op.term_count; done += OUTER_STREAMS) {
            const Term* terms = op.terms + done;
            const int streams = smaller(OUTER_STREAMS, op.term_count - done);
            Row* result = at(op.result);
            for (int start = 0; start < op.inner_width; start += TILE, result += op.width) {
                const int rows = smaller(TILE, op.inner_width - start);
                const Row* lefts[OUTER_STREAMS];
                for (int stream = 0; stream < streams; ++stream) {
                    lefts[stream] = at(terms[stream].left);
                    transpose_rows(at(terms[stream].right) + start, rows, transposed[stream]);
                }
                with_constant<ROW_VECTORS>((rows + LANES - 1) / LANES, [&](auto vectors) {
                    add_outer<decltype(vectors)::value>(result, op.width, lefts, transposed, streams);
                });
            }
        }
    }

    static void transpose_rows(const Row* rows, int count, Row* transposed) {
        for (int part = 0; part * LANES < count; ++part) {
            for (int v = 0; v < ROW_VECTORS; ++v) {
                Vector square[LANES];
                UNROLL for (int line = 0; line < LANES; ++line) {
                    square[line] = rows[smaller(part * LANES + line, count - 1)].vectors[v];
                }
                transpose(square);
                Row* target = transposed + v * LANES;
                UNROLL for (int line = 0; line < LANES; ++line) target[line].vectors[part] = square[line];
            }
        }
    }

    template <int VECTORS>
    static void add_outer(Row* result, int width, const Row* const* lefts, const Row (*rights)[TILE], int streams) {
        for_each_block<block_rows(VECTORS)>(width, [=](int first, int count) {
            with_constant<block_rows(VECTORS)>(count, [=](auto constant) {
                constexpr int COUNT = decltype(constant)::value;
                Vector sums[COUNT][VECTORS] = {};
                for (int stream = 0; stream < streams; ++stream) {
                    const Real* factors = reinterpret_cast<const Real*>(lefts[stream] + first);
                    add_products<TILE, 1>(sums, factors, rights[stream], TILE);
                }
                UNROLL for (int i = 0; i < COUNT; ++i) {
                    UNROLL for (int v = 0; v < VECTORS; ++v) result[first + i].vectors[v] += sums[i][v];
                }
            });
        });
    }
};

}  // namespace

// Returns whether all that was checked is finite. Each of the `parts` has its own workspace and its own tiles, and
// they add their sums to the gradients in order. So the result does not depend on which thread runs when.
extern "C" bool run(const Plan* plan, Real* const* tensors, Row* workspaces, Row* kept, int64_t points, int parts) {
    const int64_t tiles = (points + TILE - 1) / TILE;
    const int64_t round_size = plan->after.count ? parts * TILES_IN_A_ROUND : tiles;
    bool is_finite = true;
    for (int64_t start = 0; start < tiles; start += round_size) {
        const int64_t count = smaller(round_size, tiles - start);
#pragma omp parallel for schedule(static) reduction(&& : is_finite) if (parts > 1)
        for (int part = 0; part < parts; ++part) {
            [[maybe_unused]] WithoutDenormals scope;
            Worker worker(tensors, workspaces + part * plan->workspace_rows);
            worker.run(plan->before);
            for (int64_t tile = start + count * part / parts; tile < start + count * (part + 1) / parts; ++tile) {
                worker.move_to(tile, points, kept + tile * plan->kept_rows);
                worker.run(plan->each_tile);
            }
            is_finite = is_finite && worker.saw_only_finite();
        }
        for (int part = 0; part < parts; ++part) {
            Worker(tensors, workspaces + part * plan->workspace_rows).run(plan->after);
        }
    }
    return is_finite;
}

extern "C" int tile_size() { return TILE; }

#ifdef _OPENMP
// A forked process would wait for ever for the threads of its parent.
extern "C" void release_threads() { omp_pause_resource_all(omp_pause_soft); }
#endif
