# Set stock levels in a Notion data source that has a title, SKU, and a number, Stock.
# Needs NOTION_TOKEN and NOTION_SOURCE, the data source's id.
version: 1

input:
  file: stock.csv
  key: row.sku # a later run sends only the rows that changed

steps:
  - name: find # the steps below see this reply as `find`
    url: "https://api.notion.com/v1/data_sources/{{ env.NOTION_SOURCE }}/query"
    auth: &auth {bearer: "{{ env.NOTION_TOKEN }}"}
    headers: &headers {Notion-Version: "2025-09-03"}
    json:
      filter: {property: SKU, title: {equals: {from: sku}}}
    idempotent: true # a POST, but it only reads
    rules: &busy
      - if: status == 529 # Notion is overloaded, and has not taken the request
        then: throttle

  - when: find.results
    method: PATCH
    url: "https://api.notion.com/v1/pages/{{ find.results[0].id }}"
    auth: *auth
    headers: *headers
    json:
      properties:
        Stock: &stock {number: "{{ row.qty | int }}"}
    idempotent: true
    rules: *busy

  - when: not find.results
    url: https://api.notion.com/v1/pages
    auth: *auth
    headers: *headers
    json:
      parent: {data_source_id: "{{ env.NOTION_SOURCE }}"}
      properties:
        SKU: {title: [{text: {content: {from: sku}}}]}
        Stock: *stock
    rules: *busy

execution:
  rate_limit: {requests_per_second: 3} # counts every step
