# For exported nodes that mount the machine's own system. An image must hold something, so this one holds this file.
FROM scratch
COPY empty.Dockerfile /.distlab/
