"""Sockets outside the router: this machine's interfaces, a blocking client, and small servers."""

from kungfu.cluster.network._http import HttpRequest, HttpResponse, HttpServer
from kungfu.cluster.network._sockets import is_other_user

__all__ = ["HttpRequest", "HttpResponse", "HttpServer", "is_other_user"]
