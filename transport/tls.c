#include "transport/tls.h"

#include "base/alloc.h"
#include "base/file.h"
#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <string.h>

enum { FILE_LIMIT = 4 * MIB, VALID_SECONDS = 365 * 24 * 3600 };

static char *take_text(BIO *memory) {
    char *bytes = NULL;
    long size = BIO_get_mem_data(memory, &bytes);
    char *text = size > 0 ? strndup(bytes, (size_t)size) : NULL;
    BIO_free(memory);
    ERR_clear_error();
    return text;
}

static convoy_status read_file(const char *path, BIO **content, struct error *error) {
    size_t size = 0;
    char *bytes = file_read_all(path, FILE_LIMIT, &size);
    if (!bytes)
        return fail(error, CONVOY_INVALID, "cannot read %s: %s", path, strerror(errno));
    *content = BIO_new(BIO_s_mem());
    BIO_write(*content, bytes, (int)size);
    free(bytes);
    return CONVOY_OK;
}

/* Files are read by one library and written anew for the others, so all agree on what is in them. */
convoy_status certificates_load(const char *path, char **text, struct error *error) {
    BIO *in = NULL;
    *text = NULL;
    if (!path || read_file(path, &in, error))
        return path ? error->status : CONVOY_OK;
    BIO *out = BIO_new(BIO_s_mem());
    for (X509 *each; (each = PEM_read_bio_X509(in, NULL, NULL, NULL)); X509_free(each))
        PEM_write_bio_X509(out, each);
    BIO_free(in);
    *text = take_text(out);
    return *text ? CONVOY_OK : fail(error, CONVOY_INVALID, "%s holds no certificate in PEM form", path);
}

static bool take_key(struct identity *identity, EVP_PKEY *key) {
    unsigned char *public = NULL, digest[SHA256_DIGEST_LENGTH];
    int size = i2d_PUBKEY(key, &public);
    if (size > 0)
        EVP_EncodeBlock((unsigned char *)stpcpy(identity->pin, "sha256//"),
                        SHA256(public, (size_t)size, digest), sizeof digest);
    OPENSSL_free(public);
    BIO *out = BIO_new(BIO_s_mem());
    PEM_write_bio_PrivateKey(out, key, NULL, NULL, 0, NULL, NULL);
    identity->key = take_text(out);
    return size > 0 && identity->key;
}

convoy_status identity_load(const char *chain_path, const char *key_path, struct identity *identity,
                            struct error *error) {
    if (!chain_path != !key_path)
        return fail(error, CONVOY_INVALID,
                    "TLS needs both a certificate and its key, but only the %s is given",
                    key_path ? "key" : "certificate");
    BIO *in = NULL;
    if (!chain_path || certificates_load(chain_path, &identity->chain, error) ||
        read_file(key_path, &in, error))
        return chain_path ? error->status : CONVOY_OK;
    EVP_PKEY *key = PEM_read_bio_PrivateKey(in, NULL, NULL, ""); /* A password, so that it does not prompt. */
    BIO_free(in);
    in = BIO_new_mem_buf(identity->chain, -1);
    X509 *first = PEM_read_bio_X509(in, NULL, NULL, NULL);
    BIO_free(in);
    convoy_status status = CONVOY_OK;
    if (!key)
        status = fail(error, CONVOY_INVALID, "%s holds no unencrypted private key in PEM form", key_path);
    else if (!first || X509_check_private_key(first, key) != 1)
        status = fail(error, CONVOY_INVALID, "the key in %s is not that of the first certificate in %s",
                      key_path, chain_path);
    else if (!take_key(identity, key))
        status = fail_memory(error);
    X509_free(first);
    EVP_PKEY_free(key);
    ERR_clear_error();
    return status;
}

convoy_status identity_generate(struct identity *identity, struct error *error) {
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
    X509 *made = X509_new();
    BIO *out = BIO_new(BIO_s_mem());
    bool whole = key && made && X509_set_version(made, X509_VERSION_3) &&
                 ASN1_INTEGER_set(X509_get_serialNumber(made), 1) &&
                 X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                            (const unsigned char *)"convoy", -1, -1, 0) &&
                 X509_set_issuer_name(made, X509_get_subject_name(made)) &&
                 X509_gmtime_adj(X509_getm_notBefore(made), 0) &&
                 X509_gmtime_adj(X509_getm_notAfter(made), VALID_SECONDS) && X509_set_pubkey(made, key) &&
                 X509_sign(made, key, EVP_sha256()) && PEM_write_bio_X509(out, made) &&
                 take_key(identity, key);
    identity->chain = take_text(out);
    X509_free(made);
    EVP_PKEY_free(key);
    return whole && identity->chain ? CONVOY_OK : fail(error, CONVOY_SYSTEM, "cannot make a certificate");
}

void identity_free(struct identity *identity) {
    free(identity->chain);
    free(identity->key);
}
