/* OpenSSL reads the socket itself, but writes to a buffer of ours. Its own writes would take one
 * system call for every 16 KiB, and could raise SIGPIPE. */
#include "tls.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/common.h"
#include "net/openssl.h"

/* How much is encrypted between flushes, and read at once. */
#define BATCH_BYTES (132 << 10)
/* With room for each TLS record's own bytes, so that a write never has to wait. */
#define OUTPUT_BYTES (BATCH_BYTES + (4 << 10))
#define TLS_RECORD_BYTES 16384
/* RFC 8446 allows AES-GCM about 24 million records under one key, and OpenSSL does not count. */
#define RECORDS_PER_KEY (1 << 23)

struct kf_tls_context {
    void *native;
    int has_certificate;
    char shared_key[KF_TLS_KEY_BYTES];
};

struct kf_tls {
    void *native, *output;
    int fd;
    uint64_t records;
    const char *failure;
    char shared_key[KF_TLS_KEY_BYTES];
};

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
static struct {
    OPENSSL_CALLS(DECLARE)
} openssl;
static char why_not_loaded[200];

/* We load it ourselves, since Python's `ssl` gives C no access to a connection. A copy that Python
 * has loaded is found by its name too. It is never closed. */
static void load_openssl(void) {
    void *library = dlopen("libssl.so.3", RTLD_NOW);
    if (!library) library = dlopen("libssl.so.1.1", RTLD_NOW);
#define FIND(result, name, ...) && (openssl.name = (result(*)(__VA_ARGS__))dlsym(library, #name))
    if (!(library OPENSSL_CALLS(FIND)))
        snprintf(why_not_loaded, sizeof why_not_loaded, "%s", dlerror());
}

/* Errors queue up by thread, and Python's `ssl` reads the same queue. */
static const char *take_error(void) {
    const char *reason = openssl.ERR_reason_error_string(openssl.ERR_peek_error());
    openssl.ERR_clear_error();
    return reason ? reason : "no reason given";
}

static void forget_old_errors(void) {
    if (openssl.ERR_peek_error()) openssl.ERR_clear_error();
    errno = 0;
}

static unsigned give_server_key(void *native, const char *identity, uint8_t *key, unsigned room) {
    (void)identity;
    if (room < KF_TLS_KEY_BYTES) return 0;
    memcpy(key, ((kf_tls *)openssl.SSL_get_ex_data(native, 0))->shared_key, KF_TLS_KEY_BYTES);
    return KF_TLS_KEY_BYTES;
}

static unsigned give_client_key(void *native, const char *hint, char *identity,
                                unsigned identity_room, uint8_t *key, unsigned room) {
    snprintf(identity, identity_room, "kungfu");
    return give_server_key(native, hint, key, room);
}

/* Without this, OpenSSL would ask for one on the terminal. */
static int refuse_passphrase(char *text, int room, int is_writing, void *argument) {
    (void)text, (void)room, (void)is_writing, (void)argument;
    return -1;
}

static int configure(void *native, const char *certificate, const char *key,
                     const char *authority) {
    /* A shared key given by callback needs a suite with SHA-256. */
    if (!native || !openssl.SSL_CTX_ctrl(native, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, 0) ||
        !openssl.SSL_CTX_set_ciphersuites(native, "TLS_AES_128_GCM_SHA256"))
        return KF_TLS_NO_LIBRARY;
    /* What runs on top marks its own end. */
    openssl.SSL_CTX_set_options(native, SSL_OP_IGNORE_UNEXPECTED_EOF);
    openssl.SSL_CTX_set_num_tickets(native, 0);
    openssl.SSL_CTX_ctrl(native, SSL_CTRL_SET_READ_AHEAD, 1, 0);
    openssl.SSL_CTX_set_default_read_buffer_len(native, OUTPUT_BYTES);
    if (!certificate) {
        openssl.SSL_CTX_set_psk_client_callback(native, give_client_key);
        openssl.SSL_CTX_set_psk_server_callback(native, give_server_key);
        return KF_TLS_READY;
    }
    openssl.SSL_CTX_set_default_passwd_cb(native, refuse_passphrase);
    if (!openssl.SSL_CTX_load_verify_locations(native, authority, NULL))
        return KF_TLS_BAD_AUTHORITY;
    int is_pair = openssl.SSL_CTX_use_certificate_chain_file(native, certificate) &&
                  openssl.SSL_CTX_use_PrivateKey_file(native, key, SSL_FILETYPE_PEM) &&
                  openssl.SSL_CTX_check_private_key(native);
    return is_pair ? KF_TLS_READY : KF_TLS_BAD_PAIR;
}

kf_tls_context *kf_tls_context_new(const char *shared_key, const char *certificate,
                                   const char *key, const char *authority,
                                   kf_tls_problem *problem) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_openssl);
    kf_tls_context *context = *why_not_loaded ? NULL : calloc(1, sizeof *context);
    problem->kind = KF_TLS_NO_LIBRARY;
    const char *reason = *why_not_loaded ? why_not_loaded : "no memory is left";
    if (context) {
        forget_old_errors();
        context->has_certificate = !shared_key;
        if (shared_key) memcpy(context->shared_key, shared_key, KF_TLS_KEY_BYTES);
        context->native = openssl.SSL_CTX_new(openssl.TLS_method());
        problem->kind = configure(context->native, shared_key ? NULL : certificate, key, authority);
        reason = take_error();
        if (problem->kind == KF_TLS_READY) return context;
        kf_tls_context_free(context);
    }
    snprintf(problem->reason, sizeof problem->reason, "%s", reason);
    return NULL;
}

void kf_tls_context_free(kf_tls_context *context) {
    openssl.SSL_CTX_free(context->native);
    free(context);
}

kf_tls *kf_tls_new(kf_tls_context *context, int fd, int is_server) {
    kf_tls *tls = calloc(1, sizeof *tls);
    if (!tls) return NULL;
    tls->fd = fd;
    memcpy(tls->shared_key, context->shared_key, KF_TLS_KEY_BYTES);
    void *reader = openssl.BIO_new_socket(fd, BIO_NOCLOSE), *writer = NULL;
    if (reader && openssl.BIO_new_bio_pair(&writer, OUTPUT_BYTES, &tls->output, 1) &&
        (tls->native = openssl.SSL_new(context->native)) &&
        openssl.SSL_set_ex_data(tls->native, 0, tls)) {
        openssl.SSL_set_bio(tls->native, reader, writer);
        /* With a shared key, a server has no other way in, and a client trusts no certificate.
         * Host names are not checked: they are not known when a job's certificate is signed. */
        if (context->has_certificate || !is_server)
            openssl.SSL_set_verify(tls->native, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT,
                                   NULL);
        (is_server ? openssl.SSL_set_accept_state : openssl.SSL_set_connect_state)(tls->native);
        return tls;
    }
    openssl.BIO_free(reader);
    openssl.BIO_free(writer);
    kf_tls_free(tls);
    take_error();
    return NULL;
}

void kf_tls_free(kf_tls *tls) {
    openssl.SSL_free(tls->native);
    openssl.BIO_free(tls->output);
    free(tls);
}

/* Turns the result of a call of OpenSSL into one of ours. */
static int outcome_of(kf_tls *tls, int result) {
    if (result > 0) return result;
    int code = errno, kind = openssl.SSL_get_error(tls->native, result);
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) return 0;
    int is_alert = (openssl.ERR_peek_error() & ERR_REASON_BITS) >= SSL_AD_REASON_OFFSET;
    const char *reason = take_error();
    if (kind != SSL_ERROR_SSL) return kind == SSL_ERROR_SYSCALL && code ? -code : -EPIPE;
    if (!tls->failure) tls->failure = reason;
    return is_alert ? -ECONNABORTED : -EBADMSG;
}

int kf_tls_handshake(kf_tls *tls) {
    forget_old_errors();
    return outcome_of(tls, openssl.SSL_do_handshake(tls->native));
}

int64_t kf_tls_encrypt(kf_tls *tls, const void *data, uint64_t size) {
    uint64_t waiting = openssl.BIO_ctrl_pending(tls->output);
    if (waiting >= BATCH_BYTES) return 0;
    size = smaller(size, BATCH_BYTES - waiting);
    forget_old_errors();
    if ((tls->records += 1 + size / TLS_RECORD_BYTES) >= RECORDS_PER_KEY) {
        tls->records = 0;
        openssl.SSL_key_update(tls->native, 0);
    }
    return outcome_of(tls, openssl.SSL_write(tls->native, data, (int)size));
}

int kf_tls_flush(kf_tls *tls) {
    while (kf_tls_has_output(tls)) {
        char *data;
        int size = openssl.BIO_nread0(tls->output, &data);
        ssize_t sent = send(tls->fd, data, (size_t)size, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0) return socket_failure();
        openssl.BIO_nread(tls->output, &data, (int)sent);
    }
    return 1;
}

int64_t kf_tls_receive(kf_tls *tls, void *data, uint64_t size) {
    forget_old_errors();
    return outcome_of(tls, openssl.SSL_read(tls->native, data, (int)smaller(size, BATCH_BYTES)));
}

int kf_tls_has_output(const kf_tls *tls) { return openssl.BIO_ctrl_pending(tls->output) > 0; }

int kf_tls_is_mid_record(const kf_tls *tls) { return openssl.SSL_has_pending(tls->native); }

const char *kf_tls_failure(const kf_tls *tls) { return tls->failure; }

const char *kf_tls_certificate_failure(const kf_tls *tls) {
    long code = openssl.SSL_get_verify_result(tls->native);
    return code ? openssl.X509_verify_cert_error_string(code) : NULL;
}
