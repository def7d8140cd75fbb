# The broker has no published port, but any user of a Linux host can reach a container's address. So it takes a token,
# which only the services can read.
set -eu
umask 077
[ -s /run/nats/token ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' > /run/nats/token
cat > /run/nats/nats.conf <<END
authorization { token: "$(cat /run/nats/token)" }
jetstream { store_dir: /data }
http: "127.0.0.1:8222"
END
exec nats-server --config /run/nats/nats.conf
