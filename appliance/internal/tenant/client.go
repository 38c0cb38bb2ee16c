package tenant

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/berth/berth/internal/refusal"
)

const (
	callTimeout = 2 * time.Minute
	maxAnswer   = 16 << 20
)

// Client calls one gateway.
type Client struct {
	way  Token
	http *http.Client
}

// NewClient dials nothing. A token without a secret serves for signing in.
func NewClient(way Token) (*Client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	if way.CA != "" {
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(way.CA)) {
			return nil, errors.New("the CA is not a certificate in PEM")
		}
	}
	if dial := transport.DialContext; way.Address != "" {
		transport.Proxy, transport.DialContext = nil, func(ctx context.Context, network, _ string) (net.Conn, error) { return dial(ctx, network, way.Address) }
	}
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Client{way, &http.Client{Transport: transport, Timeout: callTimeout, CheckRedirect: stay}}, nil
}

// Call sends input, unless it is nil, as JSON to a path, which may have a query. If the gateway refuses, the error is a
// *refusal.Error. So only a command line may use this: a server would pass the gateway's words on as its own.
func Call[Out any](ctx context.Context, c *Client, method, path string, input any) (out Out, err error) {
	var body []byte
	if input != nil {
		if body, err = json.Marshal(input); err != nil {
			return out, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, c.way.URL+path, bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.way.Secret != "" {
		request.Header.Set("Authorization", "Bearer "+Token{URL: c.way.URL, Secret: c.way.Secret}.Encode())
	}
	response, err := c.http.Do(request)
	if err != nil {
		return out, fmt.Errorf("reach the gateway: %w", err)
	}
	defer response.Body.Close()
	answer, refused := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)), &refusal.Error{Status: response.StatusCode}
	switch ok := response.StatusCode == http.StatusOK; {
	case ok && answer.Decode(&out) == nil:
		return out, nil
	case !ok && answer.Decode(refused) == nil && refused.Message != "":
		return out, refused
	}
	return out, fmt.Errorf("%s answers %s, and not as a gateway does: check the address", c.way.URL, response.Status)
}
