#include "codec/digest.h"

#include <openssl/evp.h>
#include <string.h>

#include "base/fork.h"

/*
 * GMAC is a polynomial hash over a field of 2^128 elements. Two chunks that differ, and were not made from
 * the key, collide with a chance of about 2^-112. It is several times faster than SHA-256.
 */
bool chunk_digest(const void *raw, size_t size, struct digest *digest)
{
    static const unsigned char key[] = "s3ckpt chunk key", nonce[12] = {0};
    unsigned char nothing[1];
    int written;
    fork_block();
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    bool done = context && EVP_EncryptInit_ex(context, EVP_aes_128_gcm(), NULL, key, nonce) &&
                EVP_EncryptUpdate(context, NULL, &written, raw, (int)size) &&
                EVP_EncryptFinal_ex(context, nothing, &written) &&
                EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, sizeof digest->bytes, digest->bytes) > 0;
    EVP_CIPHER_CTX_free(context);
    fork_unblock();
    return done;
}

int digest_compare(const struct digest *a, const struct digest *b)
{
    return memcmp(a->bytes, b->bytes, sizeof a->bytes);
}
