
input:
  each: {http: {url: "{{ env.BASE }}/repos"}}
  http: {url: "{{ env.BASE }}/of/{{ parent.owner.login }}", query: {since: "{{ state }}"}}
  incremental: {cursor: row.at}
output: {database: "sqlite:///out.sqlite", table: items}
