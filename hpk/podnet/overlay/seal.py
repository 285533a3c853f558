"""Proof that a frame comes from the other end of its tunnel, in its place in the order.

A seal serves one direction of one tunnel. Its key is new, and each tag covers a count, so nothing can be replayed.
"""

import _ssl
import contextlib
import ctypes
import functools
import hmac
import weakref

TAG = 16
_GET_TAG = 0x10


class HmacSeal:
    """Works with any Python."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def tag(self, frame: memoryview) -> bytes:
        self._count += 1
        mac = self._keyed.copy()
        mac.update(self._count.to_bytes(12))
        mac.update(frame)
        return mac.digest()[:TAG]


class GmacSeal:
    """AES-GCM with nothing to encrypt. It is four times as fast, but the standard library has no way to it."""

    def __init__(self, key: bytes) -> None:
        library = libcrypto()
        assert library
        self._library, self._count = library, 0
        self._context = ctypes.c_void_p(library.EVP_CIPHER_CTX_new())
        weakref.finalize(self, library.EVP_CIPHER_CTX_free, self._context).atexit = False
        self._tag, self._length = ctypes.create_string_buffer(TAG), ctypes.byref(ctypes.c_int())
        if not library.EVP_EncryptInit_ex(self._context, ctypes.c_void_p(library.EVP_aes_128_gcm()), None, key, None):
            raise OSError("OpenSSL refuses AES-GCM")

    def tag(self, frame: memoryview) -> bytes:
        self._count += 1
        library, context, start = self._library, self._context, ctypes.byref(ctypes.c_char.from_buffer(frame))
        if not (
            library.EVP_EncryptInit_ex(context, None, None, None, self._count.to_bytes(12))
            and library.EVP_EncryptUpdate(context, None, self._length, start, len(frame))
            and library.EVP_EncryptFinal_ex(context, self._tag, self._length)
            and library.EVP_CIPHER_CTX_ctrl(context, _GET_TAG, TAG, self._tag)
        ):
            raise OSError("OpenSSL failed to make a tag")
        return self._tag.raw


@functools.cache
def libcrypto() -> ctypes.CDLL | None:
    """The OpenSSL that Python itself uses, or the node's if Python hides its own."""
    for name in (getattr(_ssl, "__file__", None), "libcrypto.so.3", "libcrypto.so.1.1"):
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            library.EVP_CIPHER_CTX_new.restype = library.EVP_aes_128_gcm.restype = ctypes.c_void_p
            return library
    return None
