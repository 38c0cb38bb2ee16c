//go:build linux

package front

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/components/kube"
)

// A request is one that is held or in flight. Its front's mutex guards it.
type request struct {
	caller caller
	// lasting is true of a watch or a stream, which never finishes by itself.
	lasting bool
	passed  bool
	// address is that of the apiserver which it was passed to.
	address  string
	draining *time.Timer
	cancel   context.CancelCauseFunc
	response *http.ResponseController
}

func (r *request) cut(cause error) {
	r.cancel(cause)
	// A client that neither reads nor writes would keep the handler waiting. One that has gone needs no deadline.
	soon := time.Now().Add(500 * time.Millisecond)
	_, _ = r.response.SetReadDeadline(soon), r.response.SetWriteDeadline(soon)
}

func (f *Front) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	who, err := f.identify(in, time.Now())
	if err != nil {
		f.refuse(w, err)
		return
	}
	// The apiserver's profiles and its log level are for the daemon alone.
	if strings.HasPrefix(path.Clean(in.URL.Path)+"/", "/debug/") {
		f.refuse(w, refusal{http.StatusNotFound, "this cluster does not serve /debug"})
		return
	}
	ctx, cancel := context.WithCancelCause(in.Context())
	defer cancel(nil)
	r := &request{caller: who, lasting: lasting(in), cancel: cancel, response: http.NewResponseController(w)}
	if r.lasting && who.valid != nil {
		defer time.AfterFunc(time.Until(who.valid.NotAfter), func() { cancel(errExpired) }).Stop()
	}
	if err := f.enter(r); err != nil {
		f.refuse(w, err)
		return
	}
	defer f.leave(r)
	backend, err := f.await(ctx, r)
	if err != nil {
		f.refuse(w, err)
		return
	}
	f.options.Count(Passed)
	// A small body is read before the apiserver, and so its limit, comes into it.
	if !r.lasting && in.ContentLength > 0 && in.ContentLength <= kube.SmallBody {
		_ = r.response.SetReadDeadline(time.Now().Add(holdTimeout)) // a client that has gone needs none
	}
	f.handler(backend, who, in).ServeHTTP(w, in.WithContext(ctx))
}

func lasting(r *http.Request) bool {
	query := r.URL.Query()
	asks := func(name string) bool {
		return query.Has(name) && query.Get(name) != "0" && !strings.EqualFold(query.Get(name), "false")
	}
	return asks("watch") || asks("follow") || r.Header.Get("Upgrade") != "" || strings.Contains(r.URL.Path, "/watch/")
}

// enter checks a request's right and registers it in one step, so that no revocation falls in between.
func (f *Front) enter(r *request) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.denied:
		return errDenied
	case r.caller.serial != "" && !f.serials[r.caller.serial]:
		return errRevoked
	case f.backend == nil && f.held >= maxHeld:
		return refusal{http.StatusTooManyRequests, f.reason + ", and too many requests are waiting for it: try again"}
	}
	f.requests[r] = struct{}{}
	f.held++
	return nil
}

func (f *Front) leave(r *request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.requests, r)
	f.lastEnd = time.Now()
	if !r.passed {
		f.held--
	}
	if r.draining != nil {
		r.draining.Stop()
	}
}

// await holds a request until it can be passed on.
func (f *Front) await(ctx context.Context, r *request) (*Backend, error) {
	var timeout <-chan time.Time
	for {
		f.mu.Lock()
		backend, refusing, reason, queued, changed := f.backend, f.refusing, f.reason, f.queued, f.changed
		if r.passed = backend != nil; r.passed {
			f.held, r.address = f.held-1, backend.Address
		}
		f.mu.Unlock()
		switch {
		case backend != nil:
			return backend, nil
		case refusing:
			return nil, unavailable(reason)
		case timeout == nil:
			timeout = time.After(holdTimeout)
			f.options.Wake()
		}
		select {
		case <-changed:
		case <-timeout:
			if queued {
				return nil, refusal{http.StatusTooManyRequests, reason + ": try again"}
			}
			return nil, unavailable(reason + ": try again")
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (f *Front) proxy(backend *Backend, who caller) *httputil.ReverseProxy {
	transport := backend.Plain
	if who.user != "" {
		transport = backend.Trusted
	}
	return &httputil.ReverseProxy{
		Transport:  transport,
		BufferPool: &f.buffers,
		ErrorLog:   f.server.ErrorLog,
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
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() != nil {
				err = context.Cause(r.Context())
			}
			answer(w, asRefusal(err))
		},
	}
}

func (f *Front) refuse(w http.ResponseWriter, err error) {
	refused, outcome := asRefusal(err), Refused
	if refused.code == http.StatusUnauthorized {
		outcome = Unauthorized
		// A stranger gets no connection to keep.
		w.Header().Set("Connection", "close")
	}
	f.options.Count(outcome)
	answer(w, refused)
}

// answer writes a refusal as an apiserver would, so that clients show its message.
func answer(w http.ResponseWriter, refused refusal) {
	reason := metav1.StatusReasonServiceUnavailable
	switch refused.code {
	case http.StatusUnauthorized:
		reason = metav1.StatusReasonUnauthorized
	case http.StatusNotFound:
		reason = metav1.StatusReasonNotFound
	case http.StatusTooManyRequests:
		reason = metav1.StatusReasonTooManyRequests
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refused.code)
	_ = json.NewEncoder(w).Encode(withErrors(metav1.Status{
		TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"},
		Status:   metav1.StatusFailure, Code: int32(refused.code), Reason: reason, Message: refused.message,
	}))
}

const bufferSize = 32 << 10

// bufferPool spares the proxy an allocation for each response.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buffer, ok := p.pool.Get().(*[bufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, bufferSize)
}

func (p *bufferPool) Put(buffer []byte) { p.pool.Put((*[bufferSize]byte)(buffer)) }
