import socket

PORT = 30000

# create_server sets SO_REUSEADDR. The side that closes first is the one left in TIME_WAIT.
with socket.create_server(("", PORT)) as server, socket.create_connection(("127.0.0.1", PORT)) as client:
    with server.accept()[0] as connection:
        connection.sendall(b"ok")
    print(client.makefile().read())
