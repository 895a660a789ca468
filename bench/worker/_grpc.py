"""A unary call of grpc.aio on raw bytes, with no protobuf."""

import grpc

from kungfu.bench.worker._endpoints import CallEndpoint
from kungfu.transport import join_address

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class GrpcEndpoint(CallEndpoint):
    version = f"gRPC {grpc.__version__}"

    async def serve(self, host: str) -> str:
        async def answer(data: bytes, context: object) -> object:
            self.requests.append(data)
            return next(self.replies)

        # It sends only bytes. `bytes` leaves those as they are, and copies a large message's view.
        methods = {"call": grpc.unary_unary_rpc_method_handler(answer, response_serializer=bytes)}
        handler = grpc.method_handlers_generic_handler("bench", methods)
        self._grpc = grpc.aio.server(handlers=[handler], options=_OPTIONS)
        port = self._grpc.add_insecure_port(join_address(host, 0))
        await self._grpc.start()
        return join_address(host, port)

    def dial(self, peer: str) -> None:
        self._channel = grpc.aio.insecure_channel(peer, _OPTIONS)
        self.call = self._channel.unary_unary("/bench/call", request_serializer=bytes)

    async def close(self) -> None:
        await self._channel.close()
        await self._grpc.stop(None)
        await super().close()
