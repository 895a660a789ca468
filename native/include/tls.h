/* TLS 1.3 on a socket that never blocks, by the system's OpenSSL, which is loaded on first use.
 *
 * One thread at a time may use a kf_tls. */
#pragma once
#include <stdint.h>

#define KF_TLS_KEY_BYTES 32

typedef struct kf_tls_context kf_tls_context;
typedef struct kf_tls kf_tls;

enum kf_tls_setup { KF_TLS_READY, KF_TLS_NO_LIBRARY, KF_TLS_BAD_AUTHORITY, KF_TLS_BAD_PAIR };

typedef struct {
    int kind; /* a kf_tls_setup */
    char reason[256];
} kf_tls_problem;

/* Both ends prove that they have `shared_key`, or if that is NULL, show a certificate that
 * `authority` has signed. The three are paths of PEM files. Returns NULL if it fills `problem`. */
kf_tls_context *kf_tls_context_new(const char *shared_key, const char *certificate,
                                   const char *key, const char *authority,
                                   kf_tls_problem *problem);
void kf_tls_context_free(kf_tls_context *context);

/* NULL if memory is short. It never closes `fd`. */
kf_tls *kf_tls_new(kf_tls_context *context, int fd, int is_server);
void kf_tls_free(kf_tls *tls);

/* These return 0 if they must wait, and -errno on a failure. -EBADMSG means that we refused what
 * the peer sent, -ECONNABORTED that it refused ours, and -EPIPE the end of the stream. */

/* Returns 1 once the handshake is over, though its last bytes may still need flushing. */
int kf_tls_handshake(kf_tls *tls);
/* Returns the bytes taken. They go out at the next flush. */
int64_t kf_tls_encrypt(kf_tls *tls, const void *data, uint64_t size);
/* Returns 1 once the kernel has all that was encrypted. */
int kf_tls_flush(kf_tls *tls);
/* Reads ahead, so poll(2) tells of input only after this has returned 0. */
int64_t kf_tls_receive(kf_tls *tls, void *data, uint64_t size);

int kf_tls_has_output(const kf_tls *tls);
/* After a wait for input: whether it is for the rest of a TLS record. */
int kf_tls_is_mid_record(const kf_tls *tls);
/* OpenSSL's words for the first -EBADMSG or -ECONNABORTED, and for a refused certificate. */
const char *kf_tls_failure(const kf_tls *tls);
const char *kf_tls_certificate_failure(const kf_tls *tls);
