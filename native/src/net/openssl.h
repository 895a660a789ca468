/* The part of OpenSSL's interface that we use, which is the same in 1.1.1 and 3. Declared here so
 * that building needs no headers of it. All its objects are opaque pointers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    SSL_ERROR_SSL = 1,
    SSL_ERROR_WANT_READ = 2,
    SSL_ERROR_WANT_WRITE = 3,
    SSL_ERROR_SYSCALL = 5,
    SSL_FILETYPE_PEM = 1,
    SSL_VERIFY_PEER = 1,
    SSL_VERIFY_FAIL_IF_NO_PEER_CERT = 2,
    SSL_CTRL_SET_READ_AHEAD = 41,
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123,
    SSL_OP_IGNORE_UNEXPECTED_EOF = 128, /* has no meaning in 1.1.1, which needs none */
    SSL_AD_REASON_OFFSET = 1000,        /* an error's reason from here on is the peer's alert */
    ERR_REASON_BITS = 0xFFF,
    TLS1_3_VERSION = 0x304,
    BIO_NOCLOSE = 0,
};

typedef unsigned psk_client_callback(void *, const char *, char *, unsigned, uint8_t *, unsigned);
typedef unsigned psk_server_callback(void *, const char *, uint8_t *, unsigned);

#define OPENSSL_CALLS(X)                                                              \
    X(void *, TLS_method, void)                                                       \
    X(void *, SSL_CTX_new, void *)                                                    \
    X(void, SSL_CTX_free, void *)                                                     \
    X(long, SSL_CTX_ctrl, void *, int, long, void *)                                  \
    X(uint64_t, SSL_CTX_set_options, void *, uint64_t)                                \
    X(int, SSL_CTX_set_ciphersuites, void *, const char *)                            \
    X(int, SSL_CTX_set_num_tickets, void *, size_t)                                   \
    X(void, SSL_CTX_set_default_read_buffer_len, void *, size_t)                      \
    X(void, SSL_set_verify, void *, int, void *)                                      \
    X(void, SSL_CTX_set_default_passwd_cb, void *, int (*)(char *, int, int, void *)) \
    X(int, SSL_CTX_load_verify_locations, void *, const char *, const char *)         \
    X(int, SSL_CTX_use_certificate_chain_file, void *, const char *)                  \
    X(int, SSL_CTX_use_PrivateKey_file, void *, const char *, int)                    \
    X(int, SSL_CTX_check_private_key, void *)                                         \
    X(void, SSL_CTX_set_psk_client_callback, void *, psk_client_callback *)           \
    X(void, SSL_CTX_set_psk_server_callback, void *, psk_server_callback *)           \
    X(void *, SSL_new, void *)                                                        \
    X(void, SSL_free, void *)                                                         \
    X(int, SSL_set_ex_data, void *, int, void *)                                      \
    X(void *, SSL_get_ex_data, void *, int)                                           \
    X(void, SSL_set_bio, void *, void *, void *)                                      \
    X(void, SSL_set_accept_state, void *)                                             \
    X(void, SSL_set_connect_state, void *)                                            \
    X(int, SSL_do_handshake, void *)                                                  \
    X(int, SSL_read, void *, void *, int)                                             \
    X(int, SSL_write, void *, const void *, int)                                      \
    X(int, SSL_key_update, void *, int)                                               \
    X(int, SSL_has_pending, void *)                                                   \
    X(int, SSL_get_error, void *, int)                                                \
    X(long, SSL_get_verify_result, void *)                                            \
    X(const char *, X509_verify_cert_error_string, long)                              \
    X(void *, BIO_new_socket, int, int)                                               \
    X(int, BIO_new_bio_pair, void **, size_t, void **, size_t)                        \
    X(int, BIO_free, void *)                                                          \
    X(size_t, BIO_ctrl_pending, void *)                                               \
    X(int, BIO_nread0, void *, char **)                                               \
    X(int, BIO_nread, void *, char **, int)                                           \
    X(unsigned long, ERR_peek_error, void)                                            \
    X(void, ERR_clear_error, void)                                                    \
    X(const char *, ERR_reason_error_string, unsigned long)
