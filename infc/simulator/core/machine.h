/* The state of a simulated launch. The files of this folder are compiled as one unit, after this one.

   A register is one 32-bit word for each of a warp's 32 lanes. A 64-bit register is two of them, and a narrower one
   has zeros above. Constants, parameters and predicates (0 or 1) are registers too. */
#include <fenv.h>
#include <math.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef unsigned long long u64;
typedef int32_t s32;
typedef long long s64;
typedef u32 Register[32];

enum { MAX_WARPS = 32, MAX_WORKERS = 16, MAX_OUTPUTS = 128, MAX_OPERANDS = 384, BARRIERS = 16 };
enum { SHARED_START = 1024, SHARED_END = 256 << 10, GLOBAL_CELLS = 1 << 13 };
/* The first registers. `THREAD_REGISTERS` in instructions/builder.py names them in the same order. */
enum { THREAD, LANE, WARP, PROGRAM_X, PROGRAM_Y, PROGRAM_Z, MULTIPROCESSOR };

typedef struct Warp Warp;
typedef struct Block Block;
typedef struct Op Op;

/* As `MicroOpKind` and `Flag` in instructions/builder.py, which describes them. */
enum { PURE, SHARED_LOAD, SHARED_STORE, EFFECT, NOTE, BRANCH, EXIT, BARRIER };
enum { STARTS_INSTRUCTION = 1, NEGATED = 2, COPY = 4, WGMMA = 8 };

/* A micro-operation. Its operands are register numbers: the outputs, then the inputs. */
struct Op {
    void (*run)(Warp *, const Op *, const s32 *operands, u32 lanes);
    s32 kind, flags, guard;
    s32 members; /* The register that names the lanes which must arrive together, or -1. */
    s32 operands, outputs, inputs, line;
    u32 keep; /* The bits of the result that its register holds. */
    s32 p[5];
};

typedef struct {
    u8 written, read_early;
} Usage;

typedef struct {
    u64 base, size;
    u8 *data;
    Usage *usage;
} Allocation;

/* As `_CoreLaunch` in executor.py. */
typedef struct {
    const Op *ops;
    const s32 *operands;
    const u32 *constants; /* Pairs of a register and its value. */
    const s32 *unset;     /* Registers that may be read before they are written. */
    const Allocation *allocations;
    const s64 *order;
    int (*let_others_run)(void); /* For a kernel that waits for other devices. Gives 0 if one has faulted. */
    s64 constant_count, unset_count, allocation_count, programs, registers, grid[3];
    s64 threads, shared_bytes, local_bytes, multiprocessors, overlapping, instruction_limit, clock;
    /* The workers share the rest. */
    s64 next, progress, stuck_at[MAX_WORKERS], instructions, loaded, stored, has_waited;
    s64 failed, line, program, warp;
    char code[32], message[320];
} Launch;

/* What one warp last did to some of a cell's bytes. */
typedef struct {
    u64 tick;
    u32 line;
    u16 bytes, atomic;
} Access;

/* Sixteen bytes of memory. `defined` and `copying` have a bit for each byte, and the other masks for each warp. */
typedef struct {
    u64 tick, tag;
    u32 readers, writers;
    u16 defined, copying;
    u16 wgmmas;   /* How many running ones read it. */
    u16 unfenced; /* The block's `fences` when it was last written. */
} Cell;

/* Shared memory that an asynchronous instruction uses until its group is waited for. */
typedef struct {
    u32 at, size, group, line;
} Pending;

typedef struct {
    Pending *items;
    u32 first, end, capacity, committed;
} Queue;

typedef struct {
    s32 pc;
    u32 lanes;
} Path;

typedef struct {
    u32 written_until, read_until; /* One more than the wgmma group that uses the register. */
    s32 origin;                    /* The line whose unwritten bytes make it differ from its twin, or 0. */
} RegisterState;

struct Warp {
    Register *r;
    RegisterState *state;
    Block *block;
    const Op *op;
    int id, path_count, undefined;
    u32 live, retired, held_until, votes, voters;
    bool watched, waiting, yielded, early, in_twin, saw_undefined, fenced;
    u64 since, known[MAX_WARPS]; /* Another warp's accesses before these ticks are ordered before this one's. */
    Path paths[33];
    Queue copies, wgmmas;
    u8 *local;
};

typedef struct {
    u32 arrived, waiting, expected, votes, voters;
    u64 known[MAX_WARPS];
} Barrier;

/* A worker, which runs one thread block at a time. */
struct Block {
    Launch *launch;
    int worker, warp_count;
    s64 program, executed, loaded, stored, polls, progress_seen, clock;
    u64 tick, started, synced, polled[8];
    u16 fences;
    bool has_stored;
    Warp warps[MAX_WARPS];
    Barrier barriers[BARRIERS];
    void *arena;
    size_t arena_bytes;
    jmp_buf out;
    u8 shared[SHARED_END], twin[SHARED_END];
    Cell cells[SHARED_END / 16 + GLOBAL_CELLS];
    Access accesses[(SHARED_END / 16 + GLOBAL_CELLS) * MAX_WARPS][2];
};

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define OP(name) EXPORT void op_##name(Warp *w, const Op *op, const s32 *o, u32 lanes)
#define R(index) (w->r[o[index]])
/* Lane l's 64-bit number in two operands. */
#define R64(index) join(R(index)[l], R((index) + 1)[l])
/* Lanes are independent, even where an output is also an input. */
#define EVERY_LANE _Pragma("GCC ivdep") for (int l = 0; l < 32; l++)
#define ACTIVE_LANES for (u32 rest = lanes, l; rest && (l = __builtin_ctz(rest), 1); rest &= rest - 1)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SHARED_GET(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define SHARED_SET(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define SHARED_ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_SEQ_CST)

/* An operation on up to four words of each lane: a, b, c and d. */
#define LANEWISE(name, formula)                               \
    OP(name) {                                                \
        u32 *out = R(0), keep = op->keep;                     \
        const u32 *A = R(1), *B = R(2), *C = R(3), *D = R(4); \
        const s32 p = op->p[0];                               \
        EVERY_LANE {                                          \
            u32 a = A[l], b = B[l], c = C[l], d = D[l];       \
            out[l] = (u32)(formula) & keep;                   \
        }                                                     \
    }

/* The same for 64-bit numbers a, b and c. The result is two words. */
#define LANEWISE_64(name, formula)                                                                  \
    OP(name) {                                                                                      \
        u32 *low = R(0), *high = R(1);                                                              \
        const u32 *A = R(2), *AH = R(3), *B = R(4), *BH = R(5), *C = R(6), *CH = R(7);              \
        const s32 p = op->p[0];                                                                     \
        EVERY_LANE {                                                                                \
            u64 a = join(A[l], AH[l]), b = join(B[l], BH[l]), c = join(C[l], CH[l]), x = (formula); \
            low[l] = x, high[l] = x >> 32;                                                          \
        }                                                                                           \
    }

/* Whether a and b stand in one of the relations of `p`: less (1), equal (2), greater (4) or unordered (8). */
#define RELATED(a, b) (p >> ((a) < (b) ? 0 : (a) == (b) ? 1 : (a) > (b) ? 2 : 3) & 1)

INLINE u64 join(u32 low, u32 high) { return (u64)high << 32 | low; }

INLINE u32 ballot(const u32 *predicate) {
    u32 lanes = 0;
    for (int l = 0; l < 32; l++) lanes |= (predicate[l] & 1) << l;
    return lanes;
}

INLINE void fill(u32 *out, u32 value) { EVERY_LANE out[l] = value; }

/* Ends the launch. Only its first fault is kept. */
static __attribute__((noreturn, cold, format(printf, 3, 4)))
void fail(Warp *w, const char *code, const char *format, ...) {
    Launch *launch = w->block->launch;
    if (!SHARED_ADD(launch->failed, 1)) {
        va_list values;
        va_start(values, format);
        vsnprintf(launch->message, sizeof launch->message, format, values);
        va_end(values);
        snprintf(launch->code, sizeof launch->code, "%s", code);
        launch->line = w->op ? w->op->line : 0, launch->program = w->block->program, launch->warp = w->id;
    }
    longjmp(w->block->out, 1);
}
