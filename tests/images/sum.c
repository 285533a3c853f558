/* Sums 1..N (the argument, or 1000), each rank taking a share, so the result is right only if all ranks take part. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, size, length;
    char host[MPI_MAX_PROCESSOR_NAME];
    long last = argc > 1 ? atol(argv[1]) : 1000, share = 0, total = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);
    fprintf(stderr, "rank %d of %d on %s\n", rank, size, host);
    for (long n = rank + 1; n <= last; n += size) share += n;
    MPI_Reduce(&share, &total, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("ranks=%d sum=%ld\n", size, total);
    MPI_Finalize();
    return 0;
}
