//go:build linux

package apiproxy

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/internal/refusal"
)

// A request is one that is queued or in flight. Its proxy's mutex guards it.
type request struct {
	caller caller
	// longRunning is true of a watch or a stream, which never finishes by itself.
	longRunning       bool
	linked, forwarded bool
	// address is that of the apiserver which it was forwarded to.
	address  string
	draining *time.Timer
	cancel   context.CancelCauseFunc
	response *http.ResponseController
}

func (r *request) abort(cause error) {
	r.cancel(cause)
	// A client that neither reads nor writes would keep the handler waiting. One that has gone needs no deadline.
	soon := time.Now().Add(500 * time.Millisecond)
	_, _ = r.response.SetReadDeadline(soon), r.response.SetWriteDeadline(soon)
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	if p.serveDocument(w, in) {
		return
	}
	who, err := p.identify(w, in, time.Now())
	if err != nil {
		p.refuse(w, err)
		return
	}
	// The apiserver's profiles and its log level are for the daemon alone.
	if strings.HasPrefix(path.Clean(in.URL.Path)+"/", "/debug/") {
		p.refuse(w, &refusal.Error{Status: http.StatusNotFound, Message: "this cluster does not serve /debug"})
		return
	}
	ctx, cancel := context.WithCancelCause(in.Context())
	defer cancel(nil)
	r := &request{caller: who, longRunning: longRunning(in), cancel: cancel, response: http.NewResponseController(w)}
	if r.linked = peerOf(in).node != ""; r.longRunning && !who.until.IsZero() {
		defer time.AfterFunc(time.Until(who.until), func() { cancel(errExpired) }).Stop()
	}
	if err := p.enter(r); err != nil {
		p.refuse(w, err)
		return
	}
	defer p.leave(r)
	// This wait comes before the choice of an apiserver, which an upgrade could stop meanwhile.
	p.options.Share.Admit(ctx, requestWork)
	backend, err := p.await(ctx, r)
	if err != nil {
		p.refuse(w, err)
		return
	}
	p.count(Forwarded)
	in = in.WithContext(ctx)
	w, settle := charge(p.options.Share, w, in, r.longRunning)
	defer settle()
	// A small body is read before the apiserver, and so its limit, comes into it.
	if !r.longRunning && in.ContentLength > 0 && in.ContentLength <= kube.SmallBody {
		_ = r.response.SetReadDeadline(time.Now().Add(queueTimeout)) // a client that has gone needs none
	}
	if p.forVault(in) {
		admin := who.kubeconfig && slices.Contains(who.groups, kube.OwnersGroup)
		p.options.Vault.ServeVault(w, in, VaultCaller{Admin: admin, User: who.user, Groups: who.groups, Token: who.token})
		return
	}
	p.reverseProxy(backend, who).ServeHTTP(w, in)
}

func longRunning(r *http.Request) bool {
	query := r.URL.Query()
	asks := func(name string) bool {
		return query.Has(name) && query.Get(name) != "0" && !strings.EqualFold(query.Get(name), "false")
	}
	return asks("watch") || asks("follow") || r.Header.Get("Upgrade") != "" || strings.Contains(r.URL.Path, "/watch/")
}

// enter checks a request's right and registers it in one step, so that no revocation falls in between.
func (p *Proxy) enter(r *request) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.denied:
		return errDenied
	case r.caller.serial != "" && !p.serials[r.caller.serial]:
		return errRevoked
	case p.backend == nil && p.queued >= maxQueued:
		return &refusal.Error{Status: http.StatusTooManyRequests, Message: p.reason + ", and too many requests are waiting for it: try again"}
	}
	p.requests[r] = struct{}{}
	if p.queued++; r.linked {
		p.linked++
	}
	return nil
}

func (p *Proxy) leave(r *request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.requests, r)
	if r.linked {
		p.linked--
	} else {
		p.lastEnd = time.Now()
	}
	if !r.forwarded {
		p.queued--
	}
	if r.draining != nil {
		r.draining.Stop()
	}
}

// await blocks until a request can be forwarded.
func (p *Proxy) await(ctx context.Context, r *request) (*Backend, error) {
	var timeout <-chan time.Time
	for {
		p.mu.Lock()
		backend, refusing, reason, hostFull, changed := p.backend, p.refusing, p.reason, p.hostFull, p.changed
		if r.forwarded = backend != nil; r.forwarded {
			p.queued, r.address = p.queued-1, backend.Address
		}
		p.mu.Unlock()
		switch {
		case backend != nil:
			return backend, nil
		case refusing:
			return nil, unavailable(reason)
		case timeout == nil:
			timeout = time.After(queueTimeout)
			p.options.Wake()
		}
		select {
		case <-changed:
		case <-timeout:
			if hostFull {
				return nil, &refusal.Error{Status: http.StatusTooManyRequests, Message: reason + ": try again"}
			}
			return nil, unavailable(reason + ": try again")
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (p *Proxy) reverseProxy(backend *Backend, who caller) *httputil.ReverseProxy {
	transport := backend.Plain
	if who.user != "" {
		transport = backend.Trusted
	}
	return &httputil.ReverseProxy{
		Transport:  transport,
		BufferPool: &p.buffers,
		ErrorLog:   p.errorLog,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "https", Host: backend.Address})
			r.SetXForwarded()
			header := r.Out.Header
			for name := range header {
				if strings.HasPrefix(name, "X-Remote-") || name == "X-Real-Ip" {
					delete(header, name)
				}
			}
			if who.user != "" {
				header.Del("Authorization")
				header[kube.UserHeader], header[kube.GroupHeader] = []string{who.user}, who.groups
			}
		},
		ModifyResponse: func(response *http.Response) error {
			if stream, ok := response.Body.(io.ReadWriteCloser); ok && response.StatusCode == http.StatusSwitchingProtocols {
				response.Body = duplex.LetFinish(stream)
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() != nil {
				err = context.Cause(r.Context())
			}
			answer(w, err)
		},
	}
}

func (p *Proxy) refuse(w http.ResponseWriter, err error) {
	outcome := Refused
	if asRefusal(err).Status == http.StatusUnauthorized {
		outcome = Unauthorized
		// An unauthenticated client may not keep its connection open.
		w.Header().Set("Connection", "close")
	}
	p.count(outcome)
	answer(w, err)
}

// A refusalBody has its message a second time, where OpenBao's client looks for it.
type refusalBody struct {
	metav1.Status
	Errors []string `json:"errors"`
}

// answer writes a refusal as an apiserver would, so that clients show its message.
func answer(w http.ResponseWriter, err error) {
	refused := asRefusal(err)
	reason := metav1.StatusReasonServiceUnavailable
	switch refused.Status {
	case http.StatusUnauthorized:
		reason = metav1.StatusReasonUnauthorized
	case http.StatusNotFound:
		reason = metav1.StatusReasonNotFound
	case http.StatusTooManyRequests:
		reason = metav1.StatusReasonTooManyRequests
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refused.Status)
	_ = json.NewEncoder(w).Encode(refusalBody{Errors: []string{refused.Message}, Status: metav1.Status{
		TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"},
		Status:   metav1.StatusFailure, Code: int32(refused.Status), Reason: reason, Message: refused.Message,
	}})
}

const bufferSize = 32 << 10

// bufferPool saves the proxy an allocation for each response.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*[bufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, bufferSize)
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[bufferSize]byte)(buffer)) }
