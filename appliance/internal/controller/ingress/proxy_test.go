package ingress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"net/textproto"
	"strings"
	"testing"
	"time"

	networking "k8s.io/api/networking/v1"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// readTimeout stands for the minute that the shared port gives other requests.
const readTimeout = time.Second

// before returns the URL of a proxy. Of the two pods at /app, one is the handler and one is dead, like the one at /dead.
func before(t *testing.T, app http.HandlerFunc) (*proxy, string) {
	alive, dead := netip.MustParseAddr("10.42.0.2"), netip.MustParseAddr("10.42.0.3")
	var facts routes.Facts
	var paths []networking.HTTPIngressPath
	for name, pods := range map[string][]netip.Addr{"app": {alive, dead}, "dead": {dead}, "none": nil} {
		facts.Services = append(facts.Services, routes.Service{Name: name, Ports: map[string]int32{"": 80}})
		facts.Slices = append(facts.Slices, routes.Slice{Service: name, Ports: map[string]uint16{"": 80}, Ready: pods})
		service := &networking.IngressServiceBackend{Name: name, Port: networking.ServiceBackendPort{Number: 80}}
		paths = append(paths, networking.HTTPIngressPath{Path: "/" + name, Backend: networking.IngressBackend{Service: service}})
	}
	in := &networking.Ingress{Spec: networking.IngressSpec{Rules: make([]networking.IngressRule, 1)}}
	in.Name, in.Spec.Rules[0].HTTP = "web", &networking.HTTPIngressRuleValue{Paths: paths}
	facts.Ingresses, facts.Classes = []*networking.Ingress{in}, []routes.Class{{Default: true}}
	plan := routes.Decide(routes.Zone{Instance: "id", Domain: "berth.test"}, facts)

	pod := httptest.NewServer(app)
	t.Cleanup(pod.Close)
	p := newProxy(func(_ context.Context, to netip.AddrPort) (net.Conn, error) {
		if to.Addr() != alive {
			return nil, errors.New("refused")
		}
		return net.Dial("tcp", pod.Listener.Addr().String())
	}, slog.New(slog.DiscardHandler))
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.try(w, r, plan.Sites[plan.Outcomes[0].Labels[0]], false)
	}))
	front.Config.ReadTimeout = readTimeout
	front.Start()
	t.Cleanup(front.Close)
	return p, front.URL
}

func send(request *http.Request) (string, http.Header) {
	answer := must(http.DefaultClient.Do(request)) //nolint:bodyclose // it is, below
	defer answer.Body.Close()
	return fmt.Sprint(answer.StatusCode, " ", string(must(io.ReadAll(answer.Body)))), answer.Header
}

func TestPages(t *testing.T) {
	p, url := before(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	expect := func(path, code, words string) {
		t.Helper()
		if got, _ := send(must(http.NewRequest(http.MethodGet, url+path, nil))); !strings.HasPrefix(got, code) || !strings.Contains(got, words) {
			t.Errorf("%s gives %q, want %s with %q", path, got, code, words)
		}
	}
	expect("/", "404", "nothing at that path")
	expect("/app/%2e%2e/secret", "400", `".."`)
	expect("/none", "503", "no ready pod")
	expect("/dead", "503", "does not listen")
	expect("/app", "502", "gave no answer")
	for range maxRequests {
		p.requests <- struct{}{}
	}
	expect("/app", "503", "busy")
}

func TestStalledVisitors(t *testing.T) {
	for name, request := range map[string]string{
		"an upload": "POST /app HTTP/1.1\r\nHost: web\r\nContent-Length: 9\r\n\r\nhalf",
		"an answer": "GET /app HTTP/1.1\r\nHost: web\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			cut := make(chan error, 1)
			p, url := before(t, func(w http.ResponseWriter, r *http.Request) {
				_, err := io.Copy(io.Discard, r.Body)
				for err == nil {
					_, err = w.Write(make([]byte, 1<<16))
				}
				cut <- err
			})
			p.timeout = 50 * time.Millisecond
			conn := must(net.Dial("tcp", strings.TrimPrefix(url, "http://")))
			defer conn.Close()
			must(io.WriteString(conn, request))
			select {
			case <-cut:
			case <-time.After(time.Minute):
				t.Error("the pod is still kept waiting")
			}
		})
	}
}

func TestHeaders(t *testing.T) {
	_, url := before(t, func(w http.ResponseWriter, r *http.Request) {
		body := must(io.ReadAll(r.Body))
		w.Header()["Set-Cookie"] = []string{"a=1; Domain=berth.test", "__Host-berth=1"}
		w.WriteHeader(http.StatusEarlyHints)
		r.Header.Del("Accept-Encoding")
		fmt.Fprintln(w, r.Host, r.RequestURI, string(body), r.Header)
	})
	// Half of these meet the dead pod first.
	for range 16 {
		var cookies []string
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			cookies = header["Set-Cookie"]
			return nil
		}})
		request := must(http.NewRequestWithContext(ctx, http.MethodPost, url+"/app/a%2Fb?c;d", strings.NewReader("body")))
		request.Host, request.Header = "web.berth.test", http.Header{
			"Cookie": {"__Host-berth=secret; b=2"}, "User-Agent": {""}, "Connection": {"Upgrade"}, "Upgrade": {"h2c"},
			"X-Forwarded-For": {"192.0.2.1"}, "X_Forwarded_For": {"192.0.2.1"}, "X-Forwarded-Port": {"1"}, "X-Real-Ip": {"192.0.2.1"},
		}
		const want = "200 web.berth.test /app/a%2Fb?c;d body map[Content-Length:[4] Cookie:[b=2] X-Forwarded-For:[127.0.0.1] X-Forwarded-Host:[web.berth.test] X-Forwarded-Proto:[http]]\n"
		got, header := send(request)
		if cookies = append(cookies, header["Set-Cookie"]...); got != want || fmt.Sprint(cookies) != "[a=1 a=1]" {
			t.Fatalf("got %q with the cookies %q", got, cookies)
		}
	}
}

func TestSlowUploadAndStream(t *testing.T) {
	heard := make(chan struct{})
	_, url := before(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, string(must(io.ReadAll(r.Body))))
		must(0, http.NewResponseController(w).Flush())
		<-heard
	})
	defer close(heard)
	body, upload := io.Pipe()
	go func() {
		fmt.Fprint(upload, "early ")
		time.Sleep(readTimeout * 3 / 2)
		fmt.Fprint(upload, "late")
		_ = upload.Close()
	}()
	answer := must(http.Post(url+"/app", "text/plain", body)) //nolint:bodyclose // it is, below
	defer answer.Body.Close()
	if line, err := bufio.NewReader(answer.Body).ReadString('\n'); line != "early late\n" {
		t.Errorf("got %q, %v", line, err)
	}
}
