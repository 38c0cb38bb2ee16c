//go:build linux

package gateway

import (
	"bytes"
	"crypto/tls"
	_ "embed"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/fxamacker/cbor/v2"
	"github.com/gorilla/websocket"

	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

//go:embed testdata/client.mjs
var clientScript string

const audience = "did:web:" + peer.Berth

// fields is a method's input, or a part of its output, as a client that knows only the lexicon has it.
type fields = map[string]any

// xrpc is Bluesky's client.
type xrpc struct {
	*world
	calls   *json.Encoder
	results *json.Decoder
}

type result struct {
	Status         int
	Error, Message string
	// Declared is true if the method's lexicon lists Error.
	Declared bool
	Headers  map[string]string
	Data     json.RawMessage
}

func (w *world) client() *xrpc {
	node := peer.Node(w.Host, clientScript, origin)
	calls, errCalls := node.StdinPipe()
	results, err := node.StdoutPipe()
	rig.Check(w.T, errCalls)
	rig.Check(w.T, err)
	w.Start(node)
	w.T.Cleanup(func() { _, _ = node.Process.Kill(), node.Wait() })
	return &xrpc{w, json.NewEncoder(calls), json.NewDecoder(results)}
}

// nsid returns a method's whole name.
func nsid(method string) string {
	if method == "getJob" || method == "deleteVolume" || method == "listVersions" || method == "kubectlApplyServerSide" {
		return "computer.socialweb.k8s." + method
	}
	return "com.publicdomainrelay.temp.cluster." + method
}

// token asks an account's PDS for a service token.
func (w *world) token(account peer.Account, audience, method string, lifetime time.Duration) string {
	w.T.Helper()
	var answer struct{ Token string }
	query := fields{"aud": audience, "lxm": nsid(method), "exp": time.Now().Add(lifetime).Unix()}
	rig.Check(w.T, account.API.Get(w.T.Context(), "com.atproto.server.getServiceAuth", query, &answer))
	return answer.Token
}

func (x *xrpc) send(call fields) (r result) {
	x.T.Helper()
	rig.Check(x.T, x.calls.Encode(call))
	rig.Check(x.T, x.results.Decode(&r))
	return r
}

func (x *xrpc) try(account peer.Account, method string, input fields, valid bool) result {
	x.T.Helper()
	return x.send(fields{"nsid": nsid(method), "token": x.token(account, audience, method, time.Minute), "input": input, "valid": valid})
}

// call makes a call that must succeed, and returns its output.
func call[Out any](x *xrpc, account peer.Account, method string, input fields) (out Out) {
	x.T.Helper()
	r := x.try(account, method, input, true)
	if r.Status != http.StatusOK {
		x.T.Fatalf("%s %.200v gives %d %s: %s", method, input, r.Status, r.Error, r.Message)
	}
	rig.Check(x.T, json.Unmarshal(r.Data, &out))
	return out
}

// expect checks a refusal against a text like "404 ClusterNotFound: some words".
func (x *xrpc) expect(r result, want string) {
	x.T.Helper()
	head, words, _ := strings.Cut(want, ": ")
	if got := fmt.Sprint(r.Status, " ", r.Error); got != head || !strings.Contains(r.Message, words) || !r.Declared {
		x.T.Errorf("got %s: %s (in the lexicon: %t), want %s", got, r.Message, r.Declared, want)
	}
	if r.Status == http.StatusTooManyRequests && r.Headers["retry-after"] != "5" {
		x.T.Errorf("%s has the headers %v", r.Error, r.Headers)
	}
}

func (x *xrpc) refused(account peer.Account, method string, input fields, want string) {
	x.T.Helper()
	x.expect(x.try(account, method, input, false), want)
}

// A stream is an open subscription.
type stream struct {
	*xrpc
	conn *websocket.Conn
}

// subscribe returns a stream, or the status that it was refused with.
func (x *xrpc) subscribe(account peer.Account, query string) (*stream, int) {
	x.T.Helper()
	dialer := websocket.Dialer{NetDialContext: x.Dial, TLSClientConfig: &tls.Config{RootCAs: x.pds.CA.Pool()}}
	header := http.Header{"Authorization": {"Bearer " + x.token(account, audience, "subscribeClusters", time.Minute)}}
	conn, response, err := dialer.Dial("wss://"+peer.Berth+"/xrpc/"+nsid("subscribeClusters")+query, header) //nolint:bodyclose // the library reads it
	if response == nil {
		x.T.Fatal(err)
	}
	if err != nil {
		return nil, response.StatusCode
	}
	x.T.Cleanup(func() { _ = conn.Close() })
	return &stream{x, conn}, response.StatusCode
}

// next returns a frame's body with its type, once it has proved to be canonical CBOR and to match the lexicon.
func (s *stream) next() fields {
	s.T.Helper()
	rig.Check(s.T, s.conn.SetReadDeadline(time.Now().Add(rig.Patience)))
	_, message, err := s.conn.ReadMessage()
	rig.Check(s.T, err)
	var header struct {
		Op int
		T  string
	}
	encoded, err := cbor.UnmarshalFirst(message, &header)
	rig.Check(s.T, err)
	body, err := atdata.UnmarshalCBOR(encoded)
	rig.Check(s.T, err)
	if again, err := atdata.MarshalCBOR(body); err != nil || !bytes.Equal(again, encoded) || header.Op != 1 {
		s.T.Fatalf("the frame %+v %v is not a message in canonical CBOR: %v", header, body, err)
	}
	body["$type"] = nsid("subscribeClusters") + header.T
	if r := s.send(fields{"nsid": nsid("subscribeClusters"), "frame": body}); r.Status != http.StatusOK {
		s.T.Fatalf("the frame %v does not match the lexicon: %s", body, r.Message)
	}
	body["$type"] = header.T
	return body
}

// until reads up to a frame that has some fields, and returns all that it read.
func (s *stream) until(want fields) (frames []fields) {
	s.T.Helper()
	for found := false; !found; {
		frame := s.next()
		frames, found = append(frames, frame), true
		for name, value := range want {
			found = found && frame[name] == value
		}
	}
	return frames
}
