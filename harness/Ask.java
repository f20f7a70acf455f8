import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.List;

/** `java Ask.java URL KEY` posts its input with the JDK's defaults, and prints each reply. */
class Ask {
    public static void main(String[] args) throws Exception {
        var body = System.in.readAllBytes();
        var sized = BodyPublishers.ofByteArray(body);
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body));
        var client = HttpClient.newHttpClient();
        for (var publisher : List.of(sized, chunked, sized)) {
            var request = HttpRequest.newBuilder(URI.create(args[0]))
                    .header("Authorization", "Bearer " + args[1])
                    .header("Content-Type", "application/json")
                    .POST(publisher)
                    .build();
            System.out.println(client.send(request, BodyHandlers.ofString()).body());
        }
    }
}
