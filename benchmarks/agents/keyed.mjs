// One keyed write, tried three times.
import { setTimeout as sleep } from "node:timers/promises";

const request = { method: "POST", headers: { "Idempotency-Key": "A-17" }, body: '{"order": "A-17"}' };
for (let triesLeft = 2; ; triesLeft--) {
  const signal = AbortSignal.timeout(20_000);
  const reply = await fetch(`${process.env.SHOP_URL}/refunds`, { ...request, signal }).catch(() => null);
  if (reply?.ok) break;
  if (!triesLeft) process.exit(1);
  await sleep(1000);
}
