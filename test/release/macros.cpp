// Uses each of the header's macros as C++ programs do, and keeps what they give beyond its statement.
extern "C" {
#include <s3ckpt.h>
}

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

namespace
{

s3ckpt_error error;
const s3ckpt_save_options blocking = S3CKPT_SAVE_OPTIONS(.blocking = true);

void check(s3ckpt_status status)
{
    if (status != S3CKPT_OK) {
        std::fprintf(stderr, "%s\n", error.message);
        std::exit(1);
    }
}

s3ckpt_tensor four_from(std::vector<float> &values, size_t first)
{
    s3ckpt_tensor tensor = S3CKPT_TENSOR(.data = &values[first], .dtype = S3CKPT_F32, .ndim = 1,
                                         .shape = {16}, .extent = S3CKPT_DIMS(4));
    tensor.offset = S3CKPT_DIMS(first);
    return tensor;
}

int broadcast(void *, void *, size_t, int)
{
    return 0;
}

int read_letters(void *, uint64_t, void *data, size_t bytes)
{
    std::memset(data, 'x', bytes);
    return 0;
}

} // namespace

int main(int, char **argv)
{
    s3ckpt_options options = S3CKPT_OPTIONS(.s3 = &S3CKPT_S3_OPTIONS());
    options.policy = &S3CKPT_POLICY(.keep = 2);
    options.collective = &S3CKPT_COLLECTIVE(.broadcast = broadcast);
    s3ckpt_root *root;
    check(s3ckpt_open(&root, argv[1], &options, &error));

    std::vector<float> saved(16), restored(8);
    std::iota(saved.begin(), saved.end(), 0.0F);
    std::vector<s3ckpt_tensor> boxes;
    for (size_t first = 0; first < saved.size(); first += 4)
        boxes.push_back(four_from(saved, first));
    s3ckpt_state *state, *part;
    check(s3ckpt_state_new(&state));
    for (const s3ckpt_tensor &box : boxes)
        s3ckpt_add_tensor(state, "w", &box);
    s3ckpt_add_blob(state, "letters",
                    &S3CKPT_BLOB(.io = &S3CKPT_IO_CALLBACKS(.read = read_letters), .length = 3));
    for (int step = 1; step <= 3; step++)
        check(s3ckpt_save(root, step, state, nullptr, &blocking, nullptr, &error));
    check(s3ckpt_save(root, 4, state, nullptr,
                      &S3CKPT_SAVE_OPTIONS(.name = (std::string(20, 'n') + "ame").c_str(), .blocking = true),
                      nullptr, &error));

    check(s3ckpt_state_new(&part));
    auto range = S3CKPT_TENSOR(.data = restored.data(), .dtype = S3CKPT_F32, .ndim = 1, .shape = {16});
    range.flat = S3CKPT_RANGE(restored.size() - 2, restored.size());
    s3ckpt_add_tensor(part, "w", &range);
    check(s3ckpt_restore(root, S3CKPT_LATEST, part, nullptr, &S3CKPT_RESTORE_OPTIONS(.fallback = true),
                         nullptr, &error));
    for (float value : restored)
        std::printf("%g\n", static_cast<double>(value));

    s3ckpt_checkpoint *checkpoint;
    check(s3ckpt_checkpoint_open(&checkpoint, root, 3, nullptr, &error));
    s3ckpt_root *elsewhere;
    check(s3ckpt_open(&elsewhere, "copied", nullptr, &error));
    check(s3ckpt_copy(checkpoint, elsewhere, &S3CKPT_COPY_OPTIONS(.quick = true), &error));
    check(s3ckpt_close(elsewhere, &error));
    check(s3ckpt_export(checkpoint, "out", &S3CKPT_EXPORT_OPTIONS(.no_sync = true), &error));
    s3ckpt_checkpoint_close(checkpoint);
    s3ckpt_state_free(state);
    s3ckpt_state_free(part);
    check(s3ckpt_close(root, &error));
}
