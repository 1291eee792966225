# Create Stripe customers, and write down which new id each old one got.
# Needs STRIPE_KEY.
version: 1

input:
  file: customers.csv
  key: row.legacy_id # a later run skips those already created

request:
  url: https://api.stripe.com/v1/customers
  auth: {bearer: "{{ env.STRIPE_KEY }}"}
  idempotency_key: Idempotency-Key # makes it safe to send again when a reply is lost
  idempotency_key_lasts: 24h # as Stripe documents
  form:
    email: {from: email}
    address:
      city: "{{ row.city or omit }}" # sent as address[city], or not at all

output:
  file: ids.csv
  columns:
    legacy_id: {from: legacy_id}
    id: "{{ body.id }}"
