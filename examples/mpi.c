/*
 * An MPI program whose matrix is divided among the ranks by rows. It resumes from the latest checkpoint, on
 * any number of ranks, and saves every 10 steps. It compiles as C and as C++.
 *
 *     mpicc mpi.c $(pkg-config --cflags --libs s3ckpt) -o mpi
 *     mpiexec -n 4 ./mpi s3://bucket/run 100
 */
#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include <s3ckpt.h>

enum { ROWS = 1000, COLUMNS = 256 };

static s3ckpt_error error;

static void check(s3ckpt_status status)
{
    if (status == S3CKPT_OK)
        return;
    fprintf(stderr, "%s\n", error.message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* These need no deadline of their own, because mpiexec ends every rank when one dies. */
static int broadcast(void *comm, void *data, size_t bytes, int from_rank)
{
    return bytes > INT_MAX || MPI_Bcast(data, (int)bytes, MPI_BYTE, from_rank, *(MPI_Comm *)comm);
}

static int all_gather(void *comm, const void *mine, void *all, size_t bytes)
{
    return bytes > INT_MAX ||
           MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm *)comm);
}

int main(int argc, char **argv)
{
    /* The library has threads, but calls the collectives only on the thread that called it. */
    int provided, rank, world;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &world);
    int64_t step = 0, last = argc == 3 ? strtoll(argv[2], NULL, 10) : 0;
    if (last <= 0) {
        fprintf(stderr, "usage: mpi ROOT STEPS\n");
        MPI_Finalize();
        return 2;
    }

    int64_t first = (int64_t)ROWS * rank / world, rows = (int64_t)ROWS * (rank + 1) / world - first;
    double *matrix = (double *)calloc((size_t)rows + 1, COLUMNS * sizeof *matrix);
    s3ckpt_state *state;
    if (!matrix || s3ckpt_state_new(&state) != S3CKPT_OK)
        abort();
    s3ckpt_add_tensor(state, "matrix",
                      &S3CKPT_TENSOR(.data = matrix, .dtype = S3CKPT_F64, .ndim = 2, .shape = {ROWS, COLUMNS},
                                     .offset = S3CKPT_DIMS(first, 0), .extent = S3CKPT_DIMS(rows, COLUMNS)));

    s3ckpt_root *root;
    s3ckpt_collective mpi =
        S3CKPT_COLLECTIVE(.user = &comm, .broadcast = broadcast, .all_gather = all_gather);
    check(s3ckpt_open(&root, argv[1],
                      &S3CKPT_OPTIONS(.keep = 3, .rank = rank, .world_size = world, .collective = &mpi),
                      &error));
    check(s3ckpt_resume(root, state, NULL, &step, &error));
    if (rank == 0)
        printf("starting at step %" PRId64 " on %d ranks\n", step, world);

    while (step < last) {
        for (int64_t i = 0; i < rows * COLUMNS; i++)
            matrix[i] += (double)(first * COLUMNS + i);
        if (++step % 10 == 0 || step == last)
            check(s3ckpt_save(root, step, state, NULL, NULL, NULL, &error));
    }
    check(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);
    free(matrix);
    MPI_Finalize();
    return 0;
}
