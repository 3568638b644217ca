/* Runs one operation with the checks on its registers: those of a running wgmma, and those with unwritten bytes.

   Triton reads padding that it never uses, so a read of unwritten shared memory is no fault yet. Instead the register
   gets a twin, with what it would hold had those bytes been others, and operations on it run twice. The fault comes
   when a twin that still differs reaches global memory, an address or a branch.

   A warp's register file is the registers, then their twins, then spare ones. */

INLINE s32 twin_of(const Warp *w, s32 reg) {
    return w->state[reg].origin ? reg + w->block->launch->registers : reg;
}

static void require_defined(Warp *w, s32 reg, u32 lanes) {
    if (!w->state[reg].origin) return;
    ACTIVE_LANES
        if (w->r[reg][l] != w->r[twin_of(w, reg)][l])
            fail(w, "LAUNCH_FAILED", "this uses unwritten shared memory, which line %d read", w->state[reg].origin);
}

/* An output has changed in some lanes. `other` is its twin's new value, which may be its own. */
static void update_twin(Warp *w, s32 reg, const u32 *other, u32 lanes, s32 origin) {
    RegisterState *state = &w->state[reg];
    u32 *twin = w->r[reg + w->block->launch->registers], differs = 0;
    const u32 *real = w->r[reg], *before = w->r[twin_of(w, reg)];
    EVERY_LANE {
        twin[l] = lanes >> l & 1 ? other[l] : before[l];
        differs |= twin[l] ^ real[l];
    }
    w->undefined += (differs != 0) - (state->origin != 0);
    state->origin = !differs ? 0 : origin ? origin : state->origin;
}

static void run_twin(Warp *w, const Op *op, const s32 *o, u32 lanes) {
    s32 twins[MAX_OPERANDS] = {0}, spare = 2 * w->block->launch->registers;
    for (int i = 0; i < op->outputs + op->inputs; i++) twins[i] = i < op->outputs ? spare + i : twin_of(w, o[i]);
    w->in_twin = true;
    op->run(w, op, twins, lanes);
    w->in_twin = false;
}

/* A copy of a running wgmma's total only gives it another name, which the assembler removes. */
static void check_wgmma_registers(Warp *w, const Op *op, const s32 *o) {
    if (op->flags & COPY && w->state[o[1]].written_until > w->retired) {
        w->state[o[0]].written_until = w->state[o[1]].written_until;
        return;
    }
    for (int i = 0; i < op->outputs + op->inputs; i++) {
        if (w->state[o[i]].written_until > w->retired)
            fail(w, "LAUNCH_FAILED", "this %s an accumulator of a wgmma that is still running",
                 i < op->outputs ? "writes" : "reads");
        if (i < op->outputs && w->state[o[i]].read_until > w->retired)
            fail(w, "LAUNCH_FAILED", "this changes a register while a wgmma reads it");
    }
}

OP(wgmma_fence) { w->fenced = true; }

/* The inputs are a wgmma's p[0] accumulators, and any registers of its left operand. */
OP(wgmma_hold) {
    if (!w->fenced) fail(w, "LAUNCH_FAILED", "a warp's first wgmma has no wgmma.fence before it");
    w->held_until = w->wgmmas.committed + 1;
    for (int i = 0; i < op->inputs; i++) {
        RegisterState *state = &w->state[o[i]];
        if (i < op->p[0]) state->written_until = w->held_until;
        else if (state->written_until > w->retired)
            fail(w, "LAUNCH_FAILED", "this reads an accumulator of a wgmma that is still running");
        else state->read_until = w->held_until;
    }
}

static void execute(Warp *w, const Op *op, const s32 *o, u32 lanes) {
    s32 origin = 0;
    if (w->held_until > w->retired && !(op->flags & WGMMA)) check_wgmma_registers(w, op, o);
    for (int i = 0; w->undefined && op->kind != NOTE && i < op->inputs; i++) {
        s32 reg = o[op->outputs + i];
        if (op->kind != PURE && (op->kind != SHARED_STORE || !i)) require_defined(w, reg, lanes);
        else if (w->state[reg].origin) origin = w->state[reg].origin;
    }
    if (origin && op->kind == PURE) run_twin(w, op, o, lanes);
    if (op->kind == PURE && lanes != w->live) {
        Register before[MAX_OUTPUTS];
        for (int i = 0; i < op->outputs; i++) memcpy(before[i], R(i), sizeof(Register));
        op->run(w, op, o, lanes);
        for (int i = 0; i < op->outputs; i++) {
            u32 *out = R(i);
            EVERY_LANE out[l] = lanes >> l & 1 ? out[l] : before[i][l];
        }
    } else op->run(w, op, o, lanes);
    if (w->saw_undefined) origin = op->line, w->saw_undefined = false;
    if (origin && op->kind != PURE) run_twin(w, op, o, lanes);
    for (int i = 0; (origin || w->undefined) && i < op->outputs; i++)
        if (origin || w->state[o[i]].origin) {
            const u32 *other = origin ? w->r[2 * w->block->launch->registers + i] : R(i);
            update_twin(w, o[i], other, lanes, origin);
        }
    w->watched = w->undefined || w->held_until > w->retired;
}
