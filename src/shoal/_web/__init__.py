"""`shoal status --web`: a page and Prometheus metrics, served from outside the job.

server.py   checks the token, and serves          view.py     cuts a job down to what the page draws
source.py   looks at the jobs when asked          metrics.py  /metrics
page.html, page.css, page.js                      the page, which the server joins into one file
"""
