# Create or update HubSpot contacts by address, 100 a request.
# Needs HUBSPOT_TOKEN.
version: 1

input:
  file: contacts.csv
  key: row.email | lower

request:
  url: https://api.hubapi.com/crm/v3/objects/contacts/batch/upsert
  auth: {bearer: "{{ env.HUBSPOT_TOKEN }}"}
  json: {inputs: "{{ items }}"}
  idempotent: true
  rules:
    - if: status == 400 # one invalid contact refuses all: halve the batch until it stands alone
      then: split
    - if: status == 423 # the records are locked for a moment, and nothing was written
      then: throttle
      wait: 2

batch:
  size: 100
  item:
    id: "{{ key }}"
    idProperty: email
    objectWriteTraceId: "{{ key }}" # HubSpot echoes this, which ties a result to its row
    properties:
      firstname: {from: first}
  results: (body.results or []) + (body.errors or [])
  match_key: result.objectWriteTraceId or result.context.objectWriteTraceId
  rules:
    - if: result.status == 'error'
      then: fail
      message: "{{ result.message }}"
