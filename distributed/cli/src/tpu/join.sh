# Joins a worker to a Ray cluster. The launcher sets version, head, resource and token.
set -e
umask 077
cd
PATH=$HOME/.local/bin:$PATH
if ! ray --version 2>/dev/null | grep -qx "ray, version $version"; then
  python3 -m pip install --quiet --user "ray[default]==$version"
fi
if [ "$token" ]; then
  mkdir -p .ray
  printf %s "$token" >.ray/gradlo_token
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$HOME/.ray/gradlo_token"
fi
setsid -w ray start --disable-usage-stats --address="$head" --resources="{\"$resource\": 1}" \
  </dev/null >ray-start.log 2>&1 || { tail -n 20 ray-start.log >&2; exit 1; }
