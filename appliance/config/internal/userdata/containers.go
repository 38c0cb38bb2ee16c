package userdata

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"mime/quotedprintable"
	"net/mail"
	"net/textproto"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// message unpacks a MIME message, whose headers are still in its data.
func (u *unpacker) message(p part) error {
	message, err := mail.ReadMessage(bytes.NewReader(bytes.TrimLeft(p.data, " \t\r\n")))
	if err != nil {
		// The library's message quotes the line, which may hold a secret.
		return p.at().Errorf("the MIME headers are malformed: an empty line must follow the last of them")
	}
	body, err := io.ReadAll(message.Body)
	if err != nil {
		return p.at().Errorf("read the MIME message: %w", err)
	}
	p = p.holding(body)
	p.header = textproto.MIMEHeader(message.Header)
	return u.entity(p)
}

// entity unpacks a part by what its headers declare.
func (u *unpacker) entity(p part) error {
	data, err := decodeTransfer(p.header.Get("Content-Transfer-Encoding"), p.data)
	if err != nil {
		return p.at().Errorf("%w", err)
	}
	u.size -= len(p.data) - len(data)
	// A malformed parameter still leaves the type, and a missing type leaves the first line to decide.
	mediaType, params, _ := mime.ParseMediaType(p.header.Get("Content-Type"))
	p.data, p.form = data, formOfType(mediaType)
	// Without a boundary, the type may stand for a whole message that brings its own headers.
	if strings.HasPrefix(mediaType, "multipart/") && (params["boundary"] != "" || formOf(data) != mimeMessage) {
		return u.multipart(p, params["boundary"])
	}
	return u.unpack(p)
}

func decodeTransfer(encoding string, data []byte) ([]byte, error) {
	var err error
	switch encoding = strings.ToLower(encoding); encoding {
	case "", "7bit", "8bit", "binary":
	case "base64":
		data, err = DecodeBase64(data)
	case "quoted-printable":
		data, err = io.ReadAll(quotedprintable.NewReader(bytes.NewReader(data)))
	default:
		return nil, fmt.Errorf("the transfer encoding %.32q is not known: use base64, quoted-printable or 8bit", encoding)
	}
	if err != nil {
		return nil, fmt.Errorf("the content is not %s, as its header says: %w", encoding, err)
	}
	return data, nil
}

func (u *unpacker) multipart(p part, boundary string) error {
	if boundary == "" {
		return p.at().Errorf(`the multipart Content-Type names no boundary: add boundary="..." to it`)
	}
	if u.parts++; p.depth > maxDepth || u.parts > maxParts {
		return u.unpack(p) // which names the limit
	}
	reader := multipart.NewReader(bytes.NewReader(p.data), boundary)
	for number := 1; ; number++ {
		next, err := reader.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a wrapped EOF means that the message was cut short
			return nil
		}
		var data []byte
		if err == nil {
			data, err = io.ReadAll(next)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return p.at().Errorf("the MIME message is cut short: its last line must be %.80q", "--"+boundary+"--")
		} else if err != nil {
			return p.at().Errorf("MIME part %d is malformed: an empty line must follow its headers, and all lines must end alike", number)
		}
		if err := u.entity(p.child(partName(number, next.FileName()), next.Header, data)); err != nil {
			return err
		}
	}
}

func partName(number int, file string) string {
	if file == "" || !yamltree.Printable(file) {
		return fmt.Sprintf("part %d", number)
	}
	return fmt.Sprintf("part %d (%.64s)", number, file)
}

// archive unpacks a #cloud-config-archive: a list of parts, whose other fields are MIME headers.
func (u *unpacker) archive(p part) error {
	list, err := u.parser.Parse(p.data, p.name)
	if err != nil {
		return err
	}
	if list.Kind != yamltree.List && list.Kind != yamltree.Null {
		return list.At.Errorf(`a #cloud-config-archive is a list: start each part with "- type:"`)
	}
	u.size -= len(p.data) // each content is counted instead, as often as an alias repeats it
	for i, item := range list.Items {
		content := item
		if item.Kind == yamltree.Map {
			content = item.Take("content")
		}
		if content.Kind != yamltree.Scalar {
			return content.At.Errorf(`a part needs its text under "content: |"`)
		}
		if err := u.grow(len(content.Text)); err != nil {
			return err
		}
		header := textproto.MIMEHeader{}
		for _, entry := range item.Entries {
			header.Set(entry.Key, entry.Value.Text)
		}
		header.Set("Content-Type", cmp.Or(header.Get("Type"), "text/cloud-config"))
		if err := u.entity(p.child(partName(i+1, header.Get("Filename")), header, []byte(content.Text))); err != nil {
			return err
		}
	}
	return nil
}
