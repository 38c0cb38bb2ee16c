//go:build linux

// Package httpapi serves the control API's routes that are not objects, which docs/daemon-reference.md lists.
//
// The routes come in groups, one for each subject, and each group names what it depends on. The control API has
// authenticated and authorised a request before it arrives here.
package httpapi

import (
	"encoding/json"
	"errors"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/refusal"
)

// Routes is one group of routes.
type Routes interface {
	register(*http.ServeMux)
}

// New returns the handler of all paths under api.RoutePrefix.
func New(groups ...Routes) http.Handler {
	mux := http.NewServeMux()
	for _, group := range groups {
		group.register(mux)
	}
	return http.StripPrefix(api.RoutePrefix, mux)
}

// stream adapts a route that writes its own answer, unless it returns an error.
func stream(route func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := route(w, r); err != nil {
			WriteError(w, err)
		}
	})
}

// answer adapts a route whose result is sent as JSON.
func answer[T any](route func(*http.Request) (T, error)) http.Handler {
	return stream(func(w http.ResponseWriter, r *http.Request) error {
		result, err := route(r)
		if err == nil {
			w.Header().Set("Content-Type", "application/json")
			w.Header().Set("Cache-Control", "no-store")
			_ = json.NewEncoder(w).Encode(result) // the client may have gone
		}
		return err
	})
}

// answerAbout is answer for a route about something that find looks up first, such as a cluster.
func answerAbout[S, T any](find func(*http.Request) (S, error), route func(*http.Request, S) (T, error)) http.Handler {
	return answer(func(r *http.Request) (result T, err error) {
		subject, err := find(r)
		if err != nil {
			return result, err
		}
		return route(r, subject)
	})
}

// action adapts a route that has no result. Its answer is an empty JSON object.
func action(route func(*http.Request) error) http.Handler {
	return answer(func(r *http.Request) (struct{}, error) { return struct{}{}, route(r) })
}

// WriteError answers with a Kubernetes Status. A status error or a refusal keeps its code, and any other error gets 500.
// Only the operator and their tokens reach these routes, so the whole message is sent.
func WriteError(w http.ResponseWriter, err error) {
	status := metav1.Status{Code: http.StatusInternalServerError, Reason: metav1.StatusReasonInternalError}
	if refused := refusal.As(err); refused != nil {
		status = metav1.Status{Code: int32(refused.Status), Reason: reasonOf(refused)}
	} else if known, ok := errors.AsType[*apierrors.StatusError](err); ok {
		status = known.ErrStatus
	}
	status.TypeMeta, status.Status, status.Message = metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, metav1.StatusFailure, err.Error()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status) // the client may have gone
}

// reasonOf returns Kubernetes' reason for a refusal's code. A refusal with an XRPC name comes from a gateway, and gets none.
func reasonOf(refused *refusal.Error) metav1.StatusReason {
	if refused.Name != "" {
		return metav1.StatusReasonUnknown
	}
	return map[int]metav1.StatusReason{
		http.StatusBadRequest:         metav1.StatusReasonBadRequest,
		http.StatusForbidden:          metav1.StatusReasonForbidden,
		http.StatusNotFound:           metav1.StatusReasonNotFound,
		http.StatusConflict:           metav1.StatusReasonConflict,
		http.StatusTooManyRequests:    metav1.StatusReasonTooManyRequests,
		http.StatusServiceUnavailable: metav1.StatusReasonServiceUnavailable,
	}[refused.Status]
}

func badRequest(format string, args ...any) error {
	return refusal.New(http.StatusBadRequest, format, args...)
}

func notFound(format string, args ...any) error {
	return refusal.New(http.StatusNotFound, format, args...)
}

// readBody decodes a small body that has no unknown field. Its error shows the example.
func readBody(r *http.Request, into any, example string) error {
	body := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 4<<10))
	body.DisallowUnknownFields()
	if err := body.Decode(into); err != nil {
		return badRequest("expected a body of up to 4 KiB, like %s: %v", example, err)
	}
	return nil
}

func keyOf(r *http.Request) types.NamespacedName {
	return types.NamespacedName{Namespace: r.PathValue("namespace"), Name: r.PathValue("name")}
}
