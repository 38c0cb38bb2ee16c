package atproto

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/gorilla/websocket"
)

// Socket opens a WebSocket, under the same guard as HTTP. If the server answers with an error instead, Status and ErrorName read it.
func (n *Network) Socket(ctx context.Context, address string, subprotocols ...string) (*websocket.Conn, error) {
	sockets := websocket.Dialer{
		NetDialContext: n.transport.DialContext, TLSClientConfig: n.transport.TLSClientConfig, HandshakeTimeout: callTimeout, Subprotocols: subprotocols,
	}
	conn, response, err := sockets.DialContext(ctx, address, http.Header{"User-Agent": {"berth"}}) //nolint:bodyclose // the library has copied it
	if err != nil && response != nil && response.StatusCode != http.StatusSwitchingProtocols {
		var answer atclient.ErrorBody
		_ = json.NewDecoder(response.Body).Decode(&answer) // a proxy's answer has only a status
		return nil, answer.APIError(response.StatusCode)
	}
	return conn, err
}
