# One keyed write, tried three times.
curl --silent --fail --max-time 20 --retry 2 --retry-delay 1 --retry-all-errors \
    --header "Idempotency-Key: A-17" --data order=A-17 "$SHOP_URL/refunds"
