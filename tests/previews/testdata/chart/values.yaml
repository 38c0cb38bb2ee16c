image: shop:main
redisImage: ""
host: shop.example.com
# pem has the certificate of that host, and its key.
pem: ""
secret: from-the-chart
