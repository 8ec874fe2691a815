/* Parallel loops on torch's own threads.
 *
 * A second pool would fight torch's, whose threads spin for a while after each operator. Borrowing
 * them also means that no OpenMP is needed to build this, and that `torch.set_num_threads` applies.
 */
#include "kernels.h"

/* Two ways in: torch's stable C interface, from torch 2.10, and before that its OpenMP runtime. */
typedef int32_t TorchParallelFor(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *),
                                 void *);
typedef void GompParallel(void (*)(void *), void *, unsigned, unsigned);

static TorchParallelFor *torch_parallel_for;
static GompParallel *gomp_parallel;
static int64_t threads = 1; /* any number gives the same results */

EXPORT void borrow_threads(TorchParallelFor *from_torch, GompParallel *from_openmp) {
    torch_parallel_for = from_torch;
    gomp_parallel = from_openmp;
}

EXPORT void set_thread_count(int64_t count) { threads = count; }

typedef struct {
    Task *task;
    const void *arguments;
    int64_t count, smallest_range, threads;
    int64_t next; /* the first index that no thread has claimed */
} Loop;

/* Ranges start long, so that memory is read in order, and shrink, so that a slow core and a fast
 * one finish together. */
static void work(void *shared) {
    Loop *loop = shared;
    int64_t first = __atomic_load_n(&loop->next, __ATOMIC_RELAXED);
    while (first < loop->count) {
        int64_t share = (loop->count - first) / (2 * loop->threads);
        int64_t length = share > loop->smallest_range ? share : loop->smallest_range;
        int64_t end = smaller(first + length, loop->count);
        /* If another thread got there before, this puts the new `next` in `first`. */
        if (__atomic_compare_exchange_n(&loop->next, &first, end, 0, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
            loop->task(loop->arguments, first, end);
            first = end;
        }
    }
}

static void work_for_torch(int64_t first_thread, int64_t end_thread, void *shared) { work(shared); }

void in_parallel(Task *task, const void *arguments, int64_t count, int64_t smallest_range) {
    Loop loop = {task, arguments, count, smallest_range, threads, 0};
    if (threads == 1 || count <= smallest_range) task(arguments, 0, count);
    else if (torch_parallel_for) torch_parallel_for(0, threads, 1, work_for_torch, &loop);
    else gomp_parallel(work, &loop, threads, 0);
}
